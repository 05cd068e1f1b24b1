"""A run's folder of checkpoints, on a disk or in a store: naming them, and reading what they say of themselves."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import frozen

from hooklib.backend import stores
from hooklib.backend.checkpoints import files
from hooklib.backend.checkpoints.names import Name, is_a_checkpoints, newest_first
from hooklib.backend.checkpoints.places import Disk, Store
from hooklib.backend.checkpoints.storable import DamagedError
from hooklib.backend.stores import Location
from hooklib.core.errors import CheckpointError, warn
from hooklib.core.text import writing

DEFAULT_TAG = "checkpoint"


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


class Folder:
    """With `in_background`, a store's objects are deleted on a thread."""

    def __init__(self, path: str | os.PathLike[str], in_background: bool = False) -> None:
        given = stores.location("The place of checkpoints", path)
        self.place = Disk(given.absolute()) if isinstance(given, Path) else Store(given, in_background)
        self.path: Location = self.place.path
        self._headers: dict[str, Header | None] = {}  # so that none is read twice, and ours not at all

    def open(self) -> None:
        """Make sure that it can be written to, and clear away what a killed writer has left."""
        self._headers = {}
        self.place.open()
        for name in self.place.names():
            if name.startswith(".") and name.endswith(".tmp") and is_a_checkpoints(name[1:-4]):
                self.place.remove(name)

    def reopen_if_gone(self) -> None:
        if not self.place.has_lost_its_lock():
            return
        is_gone = not self.path.is_dir()
        self.place.close()
        self.open()
        if is_gone:
            warn(f"{self.path} was deleted or moved in mid-run, with its checkpoints. The run goes on in a new one.")

    def listing(self) -> list[Location]:
        """What is named like a checkpoint, the newest first."""
        return [self.path / name for name in newest_first(self.place.names())]

    def next_path(self, tag: str | None, epoch: int, step: int, suffix: str) -> Location:
        serial = max((Name.of(path.name).serial for path in self.listing()), default=0) + 1
        return self.path / f"{tag or DEFAULT_TAG}-{serial:06d}-epoch{epoch}-step{step}{suffix}"

    def newest_good(self, tag: str | None = None) -> Location | None:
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

    def header(self, name: str) -> Header | None:
        """None if the file cannot be read."""
        if name not in self._headers:
            try:
                self._headers[name] = Header.of(files.outline(self.path / name))
            except DamagedError:
                self._headers[name] = None
        return self._headers[name]

    def remember(self, name: str, header: Header) -> None:
        """That checkpoint has been written."""
        self._headers[name] = header
        self.place.refresh()

    def remove(self, name: str) -> None:
        self._headers.pop(name, None)
        self.place.remove(name)

    def copy_in(self, source: Location) -> None:
        target = self.path / source.name
        if isinstance(target, Path):
            writing.copy_whole(stores.local(source), target)
        else:
            target.create_from(stores.local(source))
        self.place.refresh()


def locate(path: str | os.PathLike[str], tag: str | None = None) -> Location:
    """The verified checkpoint that a user's path means."""
    folder = Folder(path)
    if not folder.path.is_dir() or (folder.path / files.INDEX).exists():
        files.verify(folder.path)
        return folder.path
    if found := folder.newest_good(tag):
        return found
    raise CheckpointError(f"There is no checkpoint{f' with the tag {tag!r}' if tag else ''} in {folder.path}.")
