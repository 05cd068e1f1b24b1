"""A run's folder of checkpoints: locking it, naming them, and reading what they say of themselves."""

from __future__ import annotations

import gc
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
from attrs import frozen

from hooklib.backend.checkpoints import files
from hooklib.backend.checkpoints.storable import DamagedError
from hooklib.core import checks
from hooklib.core.errors import CheckpointError, warn
from hooklib.core.text import writing

DEFAULT_TAG = "checkpoint"
_NAME = re.compile(r"(?P<tag>[^.].*)-(?P<serial>\d{6,})-epoch(?P<epoch>\d+)-step(?P<step>\d+)\.(pt|dcp)")


@frozen
class Header:
    """What a checkpoint says of itself."""

    run_id: str
    version: int
    seconds: float
    finite: bool
    resumable: bool  # if not, it is marked: it has the weights, but the run cannot go on from it exactly
    is_autosave: bool

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> Header:
        flags = state.get("finite", True), state.get("resumable", True), state.get("autosave", False)
        return cls(state["run_id"], state["version"], state["seconds"], *flags)


@frozen
class Name:
    tag: str
    serial: int
    place: tuple[int, int]  # the epoch and the step

    @classmethod
    def of(cls, name: str) -> Name:
        match = _NAME.fullmatch(name)
        assert match
        return cls(match["tag"], int(match["serial"]), (int(match["epoch"]), int(match["step"])))


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = checks.local_path("The place of checkpoints", path).absolute()
        self._lock: _Lock | None = None
        self._headers: dict[str, Header | None] = {}  # so that none is read twice, and ours not at all

    def open(self) -> None:
        """Create and lock the folder, and clear away what a killed writer has left."""
        self._headers = {}
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = _Lock(self.path)
            self._try_a_write()
        except CheckpointError:
            raise
        except OSError as error:
            self.close()
            raise CheckpointError(
                f"Cannot write to {self.path}: {error}. Make room, or choose another checkpoint_dir."
            ) from error
        for path in self.path.glob(".*.tmp"):
            if _NAME.fullmatch(path.name[1:-4]):
                writing.delete(path)

    def reopen_if_gone(self) -> None:
        if self._lock is None or self._lock.holds():
            return
        is_gone = not self.path.is_dir()
        self.close()
        self.open()
        if is_gone:
            warn(f"{self.path} was deleted or moved in mid-run, with its checkpoints. The run goes on in a new one.")

    def close(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def listing(self) -> list[Path]:
        """What is named like a checkpoint, the newest first."""
        found = [(int(m["serial"]), path) for path in self.path.iterdir() if (m := _NAME.fullmatch(path.name))]
        return [path for _, path in sorted(found, reverse=True)]

    def next_path(self, tag: str | None, epoch: int, step: int, suffix: str) -> Path:
        serial = max((Name.of(path.name).serial for path in self.listing()), default=0) + 1
        return self.path / f"{tag or DEFAULT_TAG}-{serial:06d}-epoch{epoch}-step{step}{suffix}"

    def newest_good(self, tag: str | None = None) -> Path | None:
        """None only if there never was one."""
        candidates = [path for path in self.listing() if tag in (None, Name.of(path.name).tag)]
        for path in candidates:
            try:
                files.verify(path)
            except DamagedError as damage:
                warn(f"{damage} It is passed over.")
            else:
                return path
        if candidates:
            raise CheckpointError(
                f"All {len(candidates)} checkpoints in {self.path} are damaged. Restore one from a backup, "
                "or move them away to start afresh."
            )
        return None

    def check_owner(self, run_id: str) -> None:
        """Refuse a folder that holds the checkpoints of another run."""
        paths = self.listing()
        header = next(filter(None, (self.header(path.name) for path in paths)), None)
        if paths and (header is None or header.run_id != run_id):
            raise CheckpointError(
                f"{self.path} holds the checkpoints of another run. Go on from them with resume=True, "
                "or choose an empty checkpoint_dir."
            )

    def check_room(self, needed: int) -> None:
        """Some mounts tell nothing of their size."""
        total, _, free = shutil.disk_usage(self.path)
        if total and free < needed:
            raise CheckpointError(
                f"The disk of {self.path} has {free:,} bytes free, and the weights alone take {needed:,}. "
                "Make room, or choose another checkpoint_dir."
            )

    def header(self, name: str) -> Header | None:
        """None if the file cannot be read."""
        if name not in self._headers:
            try:
                self._headers[name] = Header.of(files.peek(self.path / name))
            except DamagedError:
                self._headers[name] = None
        return self._headers[name]

    def remember(self, name: str, header: Header) -> None:
        self._headers[name] = header

    def remove(self, path: Path) -> None:
        self._headers.pop(path.name, None)
        if path.exists():
            writing.delete(path.rename(path.with_name(f".{path.name}.tmp")))  # so that none is ever half there

    def _try_a_write(self) -> None:
        trial = self.path / ".hooklib.trial"
        try:
            trial.write_bytes(bytes(512))
        finally:
            trial.unlink(missing_ok=True)


class _Lock:
    """One live run to a folder. The system drops the lock when its process dies."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / ".hooklib.lock"
        self._lock = filelock.FileLock(self._path, thread_local=False, blocking=False, fallback_to_soft=False)
        if not self._acquire():
            gc.collect()  # a run that nobody refers to any more may hold it
            if not self._acquire():
                raise CheckpointError(
                    f"Another live run is using {folder}. Wait for it or close it, or choose another checkpoint_dir."
                )
        self._locked_file = self._path.stat()

    def holds(self) -> bool:
        """False once the file has been deleted, or its folder."""
        return self._path.exists() and os.path.samestat(self._locked_file, self._path.stat())

    def release(self) -> None:
        with suppress(OSError):
            if self._lock.is_locked and self.holds():
                self._path.unlink()
        self._lock.release()

    def _acquire(self) -> bool:
        try:
            self._lock.acquire()
        except filelock.Timeout:
            return False
        except OSError as error:
            self._path.touch()  # which raises if the folder cannot be written to at all
            warn(f"{self._path.parent} cannot be locked ({error}). Make sure that no other run uses it.")
        return True


def locate(path: str | os.PathLike[str], tag: str | None = None) -> Path:
    """The verified checkpoint that a user's path means."""
    folder = Folder(path)
    if not folder.path.is_dir() or (folder.path / files.INDEX).exists():
        files.verify(folder.path)
        return folder.path
    if found := folder.newest_good(tag):
        return found
    raise CheckpointError(f"There is no checkpoint{f' with the tag {tag!r}' if tag else ''} in {folder.path}.")
