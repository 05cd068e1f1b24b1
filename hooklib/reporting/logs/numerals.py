"""Numbers as people write them: with decimal commas, thousands marks and per cent signs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

_MISSING = {"na", "n/a", "#n/a", "null", "none", "-", "\N{EN DASH}", "\N{EM DASH}", "\\n"}
OTHER_MARK = {".": ",", ",": "."}
_GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in OTHER_MARK}
_SPACED = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}\b)")
_SHAPE = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf|infinity)")


class AmbiguousError(ValueError):
    pass


def is_numeral(cell: str) -> bool:
    return bool(_SHAPE.fullmatch(_tidied(cell)))


def is_text(cell: str) -> bool:
    """Whether it is no number under either decimal mark, and does not say that a number is missing."""
    for mark in OTHER_MARK:
        try:
            read(cell or "na", mark)
        except ValueError:
            continue
        return False
    return True


def all_have(mark: str, cells: Sequence[str]) -> bool:
    """Whether this mark stands once in each number, as it would if it marked decimals."""
    numbers = [cell for cell in cells if is_numeral(cell) and any(map(str.isdigit, cell))]
    return bool(numbers) and all(cell.count(mark) == 1 and OTHER_MARK[mark] not in cell for cell in numbers)


def decimal_mark(columns: Iterable[Sequence[str]]) -> str | None:
    """The mark of the first number that leaves no doubt, which 1,234 and 1.234 do."""
    for cell in (_tidied(cell) for cells in columns for cell in cells if "." in cell or "," in cell):
        mark = "." if cell.rfind(".") > cell.rfind(",") else ","
        if _SHAPE.fullmatch(cell) and cell.count(mark) == 1 and not _GROUPED[mark].fullmatch(cell):
            return mark
    return None


def read(cell: str, mark: str | None) -> float | None:
    """The number in a cell, or None if it says that there is none."""
    if mark != "," and "_" not in cell:
        try:
            return float(cell)
        except ValueError:
            pass
    text = _tidied(cell)
    if text in _MISSING:
        return None
    if not _SHAPE.fullmatch(text):
        raise ValueError(cell)
    whole, point, fraction = text.partition(mark or ".")
    if (other := OTHER_MARK[mark or "."]) in whole:
        if mark is None and whole.count(other) == 1 and not point:
            raise AmbiguousError(
                f"the comma in {cell!r} may mark decimals or thousands. Save without thousands marks, or with points."
            )
        if not _GROUPED[other].fullmatch(whole):
            if whole.count(other) > 1:
                raise ValueError(cell)
            raise AmbiguousError(f"{cell!r} has another decimal mark than the {mark!r} before it. Use one throughout.")
        whole = whole.replace(other, "")
    number = f"{whole}.{fraction}" if point else whole
    value = float(number)
    return float(Decimal(repr(value)) / 100) if cell.endswith("%") else value  # so that 57.3% is exactly 0.573


def _tidied(cell: str) -> str:
    text = cell.removeprefix("'").removesuffix("%").strip().replace("\N{MINUS SIGN}", "-")
    return _SPACED.sub("", text).lower()
