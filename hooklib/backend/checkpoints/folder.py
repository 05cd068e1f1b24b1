"""A run's folder of checkpoints: naming them, finding the newest good one, and deleting old ones."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hooklib.backend.checkpoints import files
from hooklib.backend.checkpoints.format import DamagedError
from hooklib.backend.checkpoints.lock import Lock
from hooklib.core.errors import CheckpointError, warn

DEFAULT_TAG = "checkpoint"
_NAME = re.compile(r"(?P<tag>[^.].*)-(?P<serial>\d{6,})-epoch\d+-step\d+\.(pt|dcp)")


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._lock: Lock | None = None
        self._headers: dict[Path, dict[str, Any]] = {}  # so that none is read twice, and ours not at all

    def open(self) -> None:
        """Create and lock the folder, and clear away what a killed writer has left."""
        self._headers = {}
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = Lock(self.path)
        except CheckpointError:
            raise
        except OSError as error:
            raise CheckpointError(f"Cannot write to {self.path}: {error}. Choose another checkpoint_dir.") from error
        for path in self.path.glob(".*.tmp"):
            if _NAME.fullmatch(path.name[1:-4]):
                files.delete(path)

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
        serial = max((int(_match(path)["serial"]) for path in self.listing()), default=0) + 1
        return self.path / f"{tag or DEFAULT_TAG}-{serial:06d}-epoch{epoch}-step{step}{suffix}"

    def newest_good(self, tag: str | None = None) -> Path | None:
        """None only if there never was one."""
        candidates = [path for path in self.listing() if tag in (None, _match(path)["tag"])]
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
        owner = next(filter(None, (_header(path).get("run_id") for path in paths)), None)
        if paths and owner != run_id:
            raise CheckpointError(
                f"{self.path} holds the checkpoints of another run. Go on from them with resume=True, "
                "or choose an empty checkpoint_dir."
            )

    def note_written(self, path: Path, run_id: str, finite: bool) -> None:
        self._headers[path] = {"run_id": run_id, "finite": finite}

    def remove(self, path: Path) -> None:
        if path.exists():
            files.delete(path.rename(path.with_name(f".{path.name}.tmp")))  # so that none is ever half there

    def prune(self, newest: Path, keep_last: int, run_id: str, spared: Collection[str]) -> None:
        """Delete this run's oldest checkpoints with the tag of `newest`, but not the last with finite weights."""
        tagged = [path for path in self.listing() if _match(path)["tag"] == _match(newest)["tag"]]
        tagged = [path for path in tagged if path.name not in spared]
        if len(tagged) <= keep_last:
            return
        headers = {path: self._headers.get(path) or _header(path) for path in tagged}
        self._headers |= headers
        ours = [path for path in tagged if headers[path].get("run_id") == run_id]
        last_finite = next((path for path in ours if headers[path]["finite"]), None)
        for path in ours[keep_last:]:
            if path != last_finite:
                self.remove(path)
                del self._headers[path]


def locate(path: str | os.PathLike[str], tag: str | None = None) -> Path:
    """The verified checkpoint that a user's path means."""
    folder = Folder(path)
    if not folder.path.is_dir() or (folder.path / files.INDEX).exists():
        files.verify(folder.path)
        return folder.path
    if found := folder.newest_good(tag):
        return found
    raise CheckpointError(f"There is no checkpoint{f' with the tag {tag!r}' if tag else ''} in {folder.path}.")


def _match(path: Path) -> re.Match[str]:
    match = _NAME.fullmatch(path.name)
    assert match
    return match


def _header(path: Path) -> dict[str, Any]:
    try:
        state = files.peek(path)
    except DamagedError:
        return {}
    return {"run_id": state["run_id"], "finite": state.get("finite", True)}
