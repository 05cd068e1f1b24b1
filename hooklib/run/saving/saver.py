"""`Saver`: how a loop writes a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any


class Saver:
    """How a host writes a checkpoint when a hook asks. Subclass it, and define `write`.

    For `SaveBest`, also define `next_path`, `path_of` and `remove`. A path is a `Path`, or text for a URL.
    """

    has_folder = False  # whether the run keeps its checkpoints itself, and so also saves at its end and on a signal

    def next_path(self, tag: str | None, epoch: int, step: int) -> Path | str | None:
        """Where the checkpoint of this `tag`, `epoch` and `step` will be, if that is known."""
        return None

    def path_of(self, name: str) -> Path | str | None:
        """Where the checkpoint is whose path ends in `name`. The folder may have moved since it was written."""
        return None

    def write(self, tag: str | None, path: Path | str | None, snapshot: Callable[[], dict[str, Any]]) -> None:
        """Write the checkpoint of this `tag` at `path`. `snapshot` gives all its state, for a host that has none."""

    def write_best(self, tag: str, path: Path | str | None, snapshot: Callable[[], dict[str, Any]]) -> None:
        """The same for a `tag`, `path` and `snapshot` of `SaveBest`, which the host must not delete by itself."""
        self.write(tag, path, snapshot)

    def prune(self, tag: str | None, path: Path | str | None, spared: Collection[str]) -> None:
        """That of this `tag` at `path` is safe, so older ones may go, but for those whose names are `spared`."""

    def remove(self, path: Path | str) -> None:
        """Delete the checkpoint at `path`, if it is there."""

    def is_done(self, wait: bool) -> bool:
        """Whether the last write is safe, for a saver that writes in the background. With `wait`, it must be."""
        return True

    def close(self) -> None:
        """Let go of the place where they go."""
