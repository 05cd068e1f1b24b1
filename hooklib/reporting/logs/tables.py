"""Reading a table as loggers write it, and as spreadsheets save it."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any

from hooklib.core.text.writing import as_csv, from_text_cell
from hooklib.monitors.vocabulary import direction_of
from hooklib.reporting import views
from hooklib.reporting.logs import columns, numerals, records
from hooklib.reporting.logs.epochs import Row, numbered

_DELIMITERS = ",;\t|"
_SEARCHED_LINES = 100


def parse(text: str, source: str) -> list[Row]:
    delimiter, header_line, header = _find_header(text, source)
    names = records.column_names(map(from_text_cell, header))
    below = {line: cells for line, cells in _lines(text, delimiter, source) if line > header_line and cells != header}
    body = _without_comments(below)
    lines = list(body)

    def place(index: int) -> str:
        return f"{source}, line {lines[index]}"

    named = {}
    for position, cells in enumerate(itertools.zip_longest(*body.values(), fillvalue="")):
        name = names[position] if position < len(names) else ""
        if position == 0 and name in ("", "Unnamed: 0"):
            continue  # a frame's index
        if not name and any(cells):
            index = next(index for index, cell in enumerate(cells) if cell)
            raise ValueError(
                f"{place(index)}, column {position + 1}: {cells[index]!r} has no name above it. Name the column, "
                "or if that is a decimal comma, save the table with semicolons."
            )
        if name and name in named:
            raise ValueError(
                f"{source}, line {header_line}, column {position + 1}: {name!r} is there twice. Rename one."
            )
        named[name] = cells
    rows: list[Row] = [{} for _ in body]
    for name, values in columns.as_numbers(named, delimiter, place).items():
        for row, value in zip(rows, values, strict=True):
            if value is not None:
                row[name] = value
    return numbered(rows, place)


def parse_own(text: str) -> list[Row] | None:
    """The rows of a table that hooklib wrote, which shows in that writing them gives the very same text."""
    if not text.startswith(("epoch,step,", "epoch,step\r\n")) or not text.endswith("\r\n"):
        return None
    try:
        header, *body = csv.reader(io.StringIO(text, newline=""))
        names = list(map(from_text_cell, header))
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
    return records.counter_of(cell) in ("epoch", "step") or (len(cell.split()) <= 2 and direction_of(cell) is not None)
