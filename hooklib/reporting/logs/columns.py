"""A table's cells as numbers: which columns are text, and which mark the decimals have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hooklib.monitors.vocabulary import direction_of, is_loss, measures_the_model
from hooklib.reporting.logs import numerals, records
from hooklib.reporting.logs.epochs import Place

Cells = Sequence[str]


def as_numbers(
    columns: Mapping[str, Cells], delimiter: str, place: Place
) -> tuple[dict[str, list[float | None]], dict[str, str]]:
    """The numeric columns, and for each column of text what shows that it is one."""
    numeric = {}
    problems = {}
    for name, cells in columns.items():
        texts = [index for index, cell in enumerate(cells) if numerals.is_text(cell)]
        if texts:
            numbers = [cell for cell in cells if numerals.is_numeral(cell) and not numerals.is_text(cell)]
            problem = f"{place(texts[0])}, column {name!r}: {cells[texts[0]][:40]!r} is not a number."
            records.check_is_text(problem, name, len(texts), len(numbers))
            problems[name] = problem
        else:
            numeric[name] = cells
    mark = _decimal_mark(numeric, delimiter)
    values = {name: _read(name, cells, mark, place, problems) for name, cells in numeric.items()}
    return {name: column for name, column in values.items() if name not in problems}, problems


def _decimal_mark(columns: Mapping[str, Cells], delimiter: str) -> str | None:
    """Known metrics and rates decide first, since any other column may be text that looks like a number."""
    known = [cells for name, cells in columns.items() if records.is_known(name)]
    if mark := numerals.decimal_mark(known):
        return mark
    mark = numerals.decimal_mark(columns.values())
    if mark is None:
        return None
    other = numerals.OTHER_MARK[mark]
    doubtful = [name for name in columns if measures_the_model(name) and numerals.all_have(other, columns[name])]
    if not doubtful:
        return mark
    # So a metric is 2.302 throughout, or else 2302. It is the former if what speaks for the latter is like "0,1" GPUs.
    witnesses = [cells for cells in columns.values() if numerals.decimal_mark([cells]) == mark]
    are_settings = all(len(set(filter(None, cells))) == 1 for cells in witnesses) and any(map(direction_of, doubtful))
    return other if are_settings or mark == delimiter or any(map(is_loss, doubtful)) else mark


def _read(name: str, cells: Cells, mark: str | None, place: Place, problems: dict[str, str]) -> list[float | None]:
    values: list[float | None] = []
    for index, cell in enumerate(cells):
        try:
            values.append(numerals.read(cell, mark) if cell else None)
        except numerals.AmbiguousError as error:
            where = f"{place(index)}, column {name!r}"
            mixes_marks = any(numerals.decimal_mark([[other]]) == mark for other in cells)
            if mark is None or mixes_marks or records.is_known(name):
                raise ValueError(f"{where}: {error}") from None
            problems[name] = f"{where}: {cell[:40]!r} is not a number with the decimal mark {mark!r}."
            break
    return values
