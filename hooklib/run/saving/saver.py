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

Location = Path | str  # text for a URL
__tracebackhide__ = True


class Saver:
    """How a host writes a checkpoint when a hook asks. Subclass it, and define `write`."""

    has_folder = False  # whether the run keeps its checkpoints itself, and so also saves at its end and on a signal

    def next_path(self, tag: str | None, epoch: int, step: int) -> Location | None:
        """Where the checkpoint of this `tag`, `epoch` and `step` will be. If None, hooks get no events of it."""
        return None

    def write(self, tag: str | None, path: Location | None, snapshot: Callable[[], Snapshot]) -> None:
        """Write the checkpoint of this `tag` at `path`. `snapshot` gives all its state, for a host that has none."""

    def close(self) -> None:
        """Let go of the place where they go."""


class Checkpoints:
    def __init__(self, saver: Saver, state: RunState, sender: Sender, snapshots: Snapshots) -> None:
        self.saver = saver
        self._state = state
        self._sender = sender
        self._snapshots = snapshots
        self._loop_state: Callable[[], Any] | None = None
        self._at_the_top: Snapshot = {}
        self._saved_at: object = None
        self._announced: object = None  # a save that hooks have heard of, and that is not yet written

    def include(self, loop_state: Callable[[], Any]) -> None:
        """Until `close`, also save what the loop knows, such as its place in the data."""
        self._loop_state = loop_state

    def note_the_top(self) -> None:
        """Until `forget_the_top`, checkpoints have the loop's own state as it is now, at the start of a pass."""
        self._at_the_top = self._snapshots.of_the_loop()

    def forget_the_top(self) -> None:
        self._at_the_top = {}

    def save_requested(self) -> None:
        orders = self._state.orders
        tags = orders.pop_saves()
        while tags:
            try:
                path = self._write(tags[0])
                del tags[0]
                self._announce(path)
            except BaseException:
                orders.put_back_saves(tags)
                raise

    def save_last(self) -> None:
        """Save because the run is ending, unless that was just done."""
        if self.saver.has_folder and self._saved_at != self._moment():
            self._announce(self._write(None))

    def finish_announcing(self) -> None:
        """After an error at `CheckpointSaved`. The event is kept with its path."""
        if self._sender.unfinished.among(CheckpointSaved):
            self._sender.send(CheckpointSaved, path=Path())

    def check_can_save(self, whole: bool = True) -> None:
        """Raise now for state that a save would refuse. A `state_dict` that raises so early is left for then."""
        loop: dict[Any, Any] = {("loop",): self._loop_state} if self._loop_state else {}
        self._snapshots.check_storable(whole, loop)

    def note_saved(self) -> None:
        self._saved_at = self._moment()

    def close(self) -> None:
        self._loop_state = None
        self.saver.close()

    def _write(self, tag: str | None) -> Location | None:
        position = self._state.position
        path = self.saver.next_path(tag, position.epoch, position.step)
        with self._state.step_clock.paused(self._sender.access.device):
            if path and self._announced != (path, self._moment()):
                self._sender.send(CheckpointSaving, path=path)
                self._announced = (path, self._moment())
            self.saver.write(tag, path, self._snapshot)
        self._announced = None
        if tag is None:
            self.note_saved()
        return path

    def _announce(self, path: Location | None) -> None:
        if path:
            self._sender.send(CheckpointSaved, path=path)

    def _snapshot(self) -> Snapshot:
        return self._snapshots.whole() | {"loop": self._loop_state and self._loop_state()} | self._at_the_top

    def _moment(self) -> object:
        history = self._state.history
        return astuple(self._state.position), len(history), history.stop_reason
