"""Writing rows as CSV, and files so that they are whole or unchanged."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_FORMULA = re.compile(r"'*[=+\-@\t\r]")  # a spreadsheet would run a cell that starts like this


def as_text_cell(name: str) -> str:
    return f"'{name}" if _FORMULA.match(name) else name


def from_text_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def as_csv(rows: Iterable[Mapping[str, Any]], columns: list[str], header: bool = True) -> str:
    writer = csv.writer(text := io.StringIO())
    if header:
        writer.writerow(map(as_text_cell, columns))
    writer.writerows([row.get(name) for name in columns] for row in rows)
    return text.getvalue()


def replace_file(path: Path, text: str) -> None:
    path = path.expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with open(temporary, "w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
