"""`Saver` is how a loop writes a checkpoint, and `Checkpoints` is when a run has it do so."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from attrs import astuple

from hooklib.core.events import CheckpointSaved, CheckpointSaving
from hooklib.run.delivery.sender import Sender
from hooklib.run.saving.snapshot import Snapshot, Snapshots
from hooklib.run.state.run_state import RunState

__tracebackhide__ = True


class Saver:
    """This one writes nothing, as in a replay."""

    has_folder = False  # whether the run keeps its checkpoints itself, and so also saves at its end and on a signal

    def next_path(self, tag: str | None, epoch: int, step: int) -> Path | None:
        """Where the next checkpoint will be. Without a path, hooks do not get the checkpoint events."""
        return None

    def write(self, tag: str | None, path: Path | None, snapshot: Callable[[], Snapshot]) -> None:
        """Write it. A host that has checkpoints of its own has no need of `snapshot`."""

    def close(self) -> None:
        """Let go of the place where they go."""


class Checkpoints:
    def __init__(self, saver: Saver, state: RunState, sender: Sender, snapshots: Snapshots) -> None:
        self.saver = saver
        self._state = state
        self._sender = sender
        self._snapshots = snapshots
        self._loop_state: Callable[[], Any] | None = None
        self._saved_at: object = None

    def include(self, loop_state: Callable[[], Any]) -> None:
        """Until `close`, also save what the loop knows, such as its place in the data."""
        self._loop_state = loop_state

    def save_requested(self) -> None:
        for tag in self._state.orders.pop_saves():
            self._save(tag)

    def save_last(self) -> None:
        """Save because the run is ending, unless that was just done."""
        if self.saver.has_folder and self._saved_at != self._moment():
            self._save(None)

    def note_saved(self) -> None:
        self._saved_at = self._moment()

    def close(self) -> None:
        self._loop_state = None
        self.saver.close()

    def _save(self, tag: str | None) -> None:
        position = self._state.position
        path = self.saver.next_path(tag, position.epoch, position.step)
        if path:
            self._sender.send(CheckpointSaving, path=path)
        self.saver.write(tag, path, self._snapshot)
        if tag is None:
            self.note_saved()
        if path:
            self._sender.send(CheckpointSaved, path=path)

    def _snapshot(self) -> Snapshot:
        return self._snapshots.whole() | {"loop": self._loop_state and self._loop_state()}

    def _moment(self) -> object:
        history = self._state.history
        return astuple(self._state.position), len(history), history.stop_reason
