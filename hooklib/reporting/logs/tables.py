"""Reading a table as loggers write it, and as spreadsheets save it."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any

from hooklib.monitors.direction import of_name
from hooklib.reporting.logs import numerals, records
from hooklib.reporting.logs.records import Place, Row
from hooklib.reporting.writing import from_text_cell

_DELIMITERS = ",;\t|"
_SEARCHED_LINES = 100


def parse(text: str, source: str) -> list[Row]:
    delimiter, header_line, header = _find_header(text, source)
    names = [records.column_name(from_text_cell(cell)) for cell in header]
    lines = []
    body = []
    for line, cells in _lines(text, delimiter, source):
        if line > header_line and cells != header and not cells[0].startswith("#"):
            lines.append(line)
            body.append(cells)

    def place(index: int) -> str:
        return f"{source}, line {lines[index]}"

    rows: list[Row] = [{} for _ in body]
    mark = numerals.decimal_mark(body)
    for position, column in enumerate(itertools.zip_longest(*body, fillvalue="")):
        name = names[position] if position < len(names) else ""
        if position == 0 and name in ("", "Unnamed: 0"):
            continue  # a frame's index
        if not name and any(column):
            index = next(index for index, cell in enumerate(column) if cell)
            raise ValueError(
                f"{place(index)}, column {position + 1}: {column[index]!r} has no name above it. Name the column, "
                "or if that is a decimal comma, save the table with semicolons."
            )
        if name and names.index(name) != position:
            raise ValueError(
                f"{source}, line {header_line}, column {position + 1}: {name!r} is there twice. Rename one."
            )
        for row, value in zip(rows, _column(name, column, mark, place), strict=True):
            if value is not None:
                row[name] = value
    return records.numbered(rows, place)


def _column(name: str, cells: tuple[str, ...], mark: str | None, place: Place) -> list[float | None]:
    values: list[float | None] = []
    problem = None
    for index, cell in enumerate(cells):
        try:
            values.append(numerals.read(cell, mark) if cell else None)
        except numerals.AmbiguousError as error:
            raise ValueError(f"{place(index)}, column {name!r}: {error}") from None
        except ValueError:
            values.append(None)
            problem = problem or f"{place(index)}, column {name!r}: {cell[:40]!r} is not a number."
    if problem:
        records.report_text(problem, name in ("epoch", "step") or any(value is not None for value in values))
    return values


def _lines(text: str, delimiter: str, source: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers and without their trailing empty cells."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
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
    candidates: list[tuple[Any, ...]] = []
    for delimiter in _DELIMITERS:
        start = list(itertools.islice(_lines(text[:100_000], delimiter, source), _SEARCHED_LINES))
        numeric = [any(map(numerals.is_numeral, cells)) for _, cells in start]
        for index, (line, cells) in enumerate(start):
            if not numeric[index] and any(numeric[index + 1 :]):
                familiar = sum(map(_is_familiar, cells))
                fits = len(start[index + 1][1]) <= len(cells)
                score = (familiar, numeric[index + 1], sum(map(bool, cells)), fits, -line)
                candidates.append((score, delimiter, line, cells))
    if not candidates:
        raise ValueError(
            f"{source} has no row of names with numbers below it. A table needs a header, such as epoch,val_loss, "
            "and at least one row. JSON must start the file, with no text before it."
        )
    _, delimiter, line, cells = max(candidates, key=lambda candidate: candidate[0])
    return delimiter, line, cells


def _is_familiar(cell: str) -> bool:
    return records.column_name(cell) in ("epoch", "step") or (len(cell.split()) <= 2 and of_name(cell) is not None)
