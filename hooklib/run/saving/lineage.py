"""Which of a folder's checkpoints a run may delete."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from hooklib.backend.checkpoints.folder import Folder, Header
from hooklib.backend.checkpoints.names import Name
from hooklib.backend.stores import Location


class Lineage:
    """Those that it came from, and those that its resume passed over. Only rank 0 keeps this.

    A run's id does not prove either: another process may have taken the same run further.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._ancestors: set[str] = set()
        self._passed_over: set[str] = set()

    def start_from(
        self, path: Location | None, checkpoint: Mapping[str, Any] | None, passed_over: Iterable[str]
    ) -> None:
        self._ancestors = set()
        self._passed_over = set(passed_over)
        if path is None or checkpoint is None or path not in (listing := self._folder.listing()):
            return
        if "lineage" in checkpoint:
            self._ancestors = {path.name, *checkpoint["lineage"]["ancestors"]}
            self._passed_over |= set(checkpoint["lineage"]["passed_over"])
            return
        earlier = {older.name: self._folder.header(older.name) for older in listing[listing.index(path) :]}
        self._ancestors = {name for name, header in earlier.items() if header and header.run_id == checkpoint["run_id"]}

    def state_dict(self) -> dict[str, list[str]]:
        return {"ancestors": sorted(self._ancestors), "passed_over": sorted(self._passed_over)}

    def add(self, name: str) -> None:
        self._ancestors.add(name)

    def forget(self, name: str) -> None:
        self._ancestors.discard(name)
        self._passed_over.discard(name)

    def ancestors(self) -> dict[str, Header]:
        """Those that are still there, the newest first."""
        there = [path.name for path in self._folder.listing() if path.name in self._ancestors]
        self._ancestors = set(there)
        return {name: header for name in there if (header := self._folder.header(name))}

    def overtaken_by(self, name: str) -> list[str]:
        """Those that were passed over, and that a run with this checkpoint is beyond."""
        return sorted(other for other in self._passed_over if Name.of(other).place <= Name.of(name).place)
