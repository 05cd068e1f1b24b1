"""Writing rows as CSV, and files so that they are whole or unchanged."""

from __future__ import annotations

import csv
import errno
import io
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from hooklib.core.text.reprs import printable

_FORMULA = re.compile(r"'*[=+\-@\t\r]")  # a spreadsheet would run a cell that starts like this
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EPERM, errno.EACCES)


def as_text_cell(name: str) -> str:
    return printable(f"'{name}" if _FORMULA.match(name) else name, but="\t\r\n")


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
        with open(temporary, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
            flush(file)
        put_in_place(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def copy_whole(source: Path, path: Path) -> None:
    """A file or a folder."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, temporary)
        for part in temporary.iterdir() if source.is_dir() else [temporary]:
            with open(part, "ab") as file:
                flush(file)
        put_in_place(temporary, path)
    finally:
        delete(temporary)


def append_to_file(path: Path, text: str) -> None:
    """All of `text` or, as on a full disk, none."""
    size = path.stat().st_size
    try:
        with open(path, "a", encoding="utf-8", newline="") as file:
            file.write(text)
    except BaseException:
        with suppress(OSError):  # which has the same cause as the error in hand
            os.truncate(path, size)
        raise


def put_in_place(temporary: Path, path: Path) -> None:
    """Let a flushed file or folder take the place of `path`, so that no crash leaves anything in between."""
    if temporary.is_dir():
        _flush_folder(temporary)
    os.replace(temporary, path)
    _flush_folder(path.parent)


def flush(file: IO[Any]) -> None:
    file.flush()
    _sync(file.fileno())


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    """To the disk, on the file systems that can. Some network and FUSE mounts cannot."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
