"""Reading a log of any tool: JSON, JSON Lines, a table or TensorBoard's events."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

import chardet

from hooklib.core import checks
from hooklib.reporting.logs import records, tables, tensorboard
from hooklib.reporting.logs.epochs import Row

OWN_TABLE = "hooklib.table"
MAX_BYTES = 512 * 2**20
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()  # noqa: SIM905


def read(path: str | os.PathLike[str]) -> list[Row] | dict[str, Any]:
    """The rows of another tool's log. A file that has a format of its own, as hooklib's do, comes as a dict."""
    file = checks.local_path("A log's path", path)
    if tensorboard.holds_events(file):
        return tensorboard.rows(file)
    text = _decoded(file)
    if own_rows := tables.parse_own(text, file.name):
        return {"format": OWN_TABLE, "rows": own_rows}
    if not re.match(r"\s*(\{|\[\s*[{\]])", text):
        return records.joined(tables.parse(text, file.name))
    if text.count("{") > records.MAX_ROWS:
        raise ValueError(f"{file.name} has more than {records.MAX_ROWS:,} rows, the limit for a log. Keep fewer.")
    try:
        content = json.loads(text)
    except RecursionError:
        raise ValueError(f"{file.name} is nested far too deeply to be a log.") from None
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise _bad_json(file, error.lineno, error) from None
        return _json_lines(file, text)
    if isinstance(content, dict) and isinstance(content.get("format"), str):
        return content
    if isinstance(content, dict) and _is_one_row(content):
        content = [content]
    return records.joined(records.from_memory(content, lambda index: f"{file.name}, entry {index + 1}"))


def _is_one_row(content: dict[str, Any]) -> bool:
    values = content.values()
    return not any(isinstance(value, list) for value in values) and not all(isinstance(value, dict) for value in values)


def _decoded(file: Path) -> str:
    if file.is_dir():
        raise ValueError(f"{file} is a folder. Give the log in it, such as metrics.csv or trainer_state.json.")
    too_large = ValueError(f"{file} is larger than {MAX_BYTES >> 20} MiB, the limit for a log. Keep fewer columns.")
    if file.stat().st_size > MAX_BYTES:
        raise too_large
    with open(file, "rb") as stream:
        data = stream.read(file.stat().st_size or MAX_BYTES + 1)  # a pipe has no size
    if len(data) > MAX_BYTES:
        raise too_large
    text = data.decode(
        chardet.detect(data, max_bytes=MAX_BYTES, include_encodings=_ENCODINGS)["encoding"] or "ascii", "replace"
    )
    if "\0" in text or data.startswith(b"PK\x03\x04"):
        raise ValueError(f"{file.name} is not text. Save it as CSV first.")
    return text.rstrip("\x1a")


def _json_lines(file: Path, text: str) -> list[Row]:
    lines = [(number, line) for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1) if line.strip()]
    rows = []
    for number, line in lines:
        try:
            rows.append(json.loads(line))
        except RecursionError:
            raise ValueError(f"{file.name}, line {number} is nested far too deeply to be a row.") from None
        except json.JSONDecodeError as error:
            raise _bad_json(file, number, error) from None
    return records.joined(records.from_memory(rows, lambda index: f"{file.name}, line {lines[index][0]}"))


def _bad_json(file: Path, line: int, error: json.JSONDecodeError) -> ValueError:
    around = error.doc[: error.pos].rstrip()[-1:] + error.doc[error.pos :][:1]
    remedy = "Remove the comma before it." if around in (",]", ",}") else "Is it cut off?"
    return ValueError(f"{file.name}, line {line}, column {error.colno}: not valid JSON ({error.msg}). {remedy}")
