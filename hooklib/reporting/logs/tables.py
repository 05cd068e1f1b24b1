"""Reading a table as loggers write it, and as spreadsheets save it."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hooklib.core.text.writing import as_csv, from_text_cell
from hooklib.monitors.vocabulary import direction_of
from hooklib.reporting import views
from hooklib.reporting.logs import columns, numerals, one_run, records
from hooklib.reporting.logs.columns import Cells
from hooklib.reporting.logs.epochs import Place, Row, numbered

_DELIMITERS = ",;\t|"
_SEARCHED_LINES = 100
_SEARCHED_CHARACTERS = 2_000_000
MAX_CELLS = 20_000_000


def parse(text: str, source: str) -> list[Row]:
    delimiter, header_line, header = _find_header(text, source)
    _check_size(text, delimiter, source)
    below = {line: cells for line, cells in _lines(text, delimiter, source) if line > header_line and cells != header}
    body = _without_comments(below)
    lines = list(body)
    if len(body) * max(map(len, body.values()), default=0) > MAX_CELLS:
        raise _too_large(source)

    def place(index: int) -> str:
        return f"{source}, line {lines[index]}"

    names = records.column_names(map(from_text_cell, header), source)
    named = _by_name(itertools.zip_longest(*body.values(), fillvalue=""), names, f"{source}, line {header_line}", place)
    del below, body  # so that each cell is held only once
    numbers, problems = columns.as_numbers(named, delimiter, place)
    labels = {name: cells for name, cells in named.items() if name not in numbers or one_run.names_a_run(name)}
    del named
    rows: list[Row] = [{} for _ in lines]
    for name, values in numbers.items():
        for row, value in zip(rows, values, strict=True):
            if value is not None:
                row[name] = value
    one_run.check_labels(rows, labels, source)
    records.leave_out(problems, numbers)
    return numbered(rows, place)


def _by_name(table: Iterable[Cells], names: Sequence[str | None], header: str, place: Place) -> dict[str, Cells]:
    named = {}
    for position, cells in enumerate(table):
        name = names[position] if position < len(names) else ""
        if name is None or (position == 0 and name in ("", "Unnamed: 0")):  # the latter is a frame's index
            continue
        if not name and any(cells):
            index = next(index for index, cell in enumerate(cells) if cell)
            raise ValueError(
                f"{place(index)}, column {position + 1}: {cells[index]!r} has no name above it. Name the column, "
                "or if that is a decimal comma, save the table with semicolons."
            )
        if name and name in named:
            raise ValueError(f"{header}, column {position + 1}: {name!r} is there twice. Rename one.")
        named[name] = cells
    return named


def _check_size(text: str, delimiter: str, source: str) -> None:
    lines = max(text.count("\n"), text.count("\r"))
    if lines > records.MAX_ROWS or lines + text.count(delimiter) > MAX_CELLS:
        raise _too_large(source)


def _too_large(source: str) -> ValueError:
    return ValueError(
        f"{source} has more than {records.MAX_ROWS:,} rows or {MAX_CELLS:,} cells, the limits for a table. "
        "Keep fewer rows or columns."
    )


def parse_own(text: str, source: str) -> list[Row] | None:
    """The rows of a table that hooklib wrote, which shows in that writing them gives the very same text."""
    if not text.startswith(("epoch,step,", "epoch,step\r\n")) or not text.endswith("\r\n"):
        return None
    _check_size(text, ",", source)
    try:
        body = csv.reader(_split(text))
        names = list(map(from_text_cell, next(body)))
        rows = [
            {name: _own_value(name, cell) for name, cell in zip(names, cells, strict=True) if cell} for cells in body
        ]
    except (ValueError, csv.Error):
        return None
    if not rows or not all(map(_has_own_counters, rows)):
        return None
    epochs = [row["epoch"] for row in rows]
    is_as_written = views.columns(rows) == names and as_csv(rows, names) == text
    return rows if is_as_written and epochs == sorted(epochs) else None


def _has_own_counters(row: dict[str, float]) -> bool:
    """Epochs count from 1. Only a baseline, before the first update, is of epoch 0."""
    counters = row.get("epoch", -1), row.get("step", -1)
    return counters == (0, 0) or (counters[0] >= 1 and counters[1] >= 0)


def _own_value(name: str, cell: str) -> float:
    return int(cell) if name in ("epoch", "step") else float(cell)


def _without_comments(lines: dict[int, list[str]]) -> dict[int, list[str]]:
    """A line that starts with # is a comment, unless the first column is text and the line has numbers."""
    plain = {line: cells for line, cells in lines.items() if not cells[0].startswith("#")}
    if any(numerals.is_numeral(cells[0]) for cells in plain.values()):
        return plain
    return {line: cells for line, cells in lines.items() if line in plain or any(map(numerals.is_numeral, cells[1:]))}


def _split(text: str) -> Iterator[str]:
    """Its lines with their ends. `StringIO` would hold four bytes for each character."""
    return (match[0] for match in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))


def _lines(text: str, delimiter: str, source: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers and without their trailing empty cells."""
    reader = csv.reader(_split(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"{source}, line {reader.line_num}: {error}. Is a quotation mark left open?") from None


def _find_header(text: str, source: str) -> tuple[str, int, list[str]]:
    """The row that looks most like names above numbers, under any delimiter."""
    lines = list(itertools.islice(_split(text[:_SEARCHED_CHARACTERS]), 10 * _SEARCHED_LINES))
    beginning = "".join(lines)
    candidates: list[tuple[Any, ...]] = []
    for delimiter in _DELIMITERS:
        start = list(itertools.islice(_lines(beginning, delimiter, source), _SEARCHED_LINES))
        numeric = [any(map(numerals.is_numeral, cells)) for _, cells in start]
        for index, (line, cells) in enumerate(start):
            if not numeric[index] and any(numeric[index + 1 :]):
                familiar = sum(map(_is_familiar, cells))
                fits = len(start[index + 1][1]) <= len(cells)
                score = (familiar, numeric[index + 1], sum(map(bool, cells)), fits, -line)
                candidates.append((score, delimiter, line, cells))
    if not candidates and any(sum(map(numerals.is_numeral, line.split())) > 1 for line in lines):
        raise ValueError(f"{source} has spaces between its columns. Save it with commas, semicolons or tabs.")
    if not candidates:
        raise ValueError(
            f"{source} has no row of names with numbers below it. A table needs a header, such as epoch,val_loss, "
            "and at least one row. JSON must start the file, with no text before it."
        )
    _, delimiter, line, cells = max(candidates, key=lambda candidate: candidate[0])
    return delimiter, line, cells


def _is_familiar(cell: str) -> bool:
    return records.counter_of(cell) in ("epoch", "step") or (len(cell.split()) <= 2 and direction_of(cell) is not None)
