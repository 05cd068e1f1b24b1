"""When a run saves, and the `Saver` through which it does."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from attrs import astuple, frozen

from hooklib.core.directive_fields import BestSave
from hooklib.core.events import CheckpointSaved, CheckpointSaving
from hooklib.run.saving.best import Location
from hooklib.run.saving.snapshot import RunSerializer, Snapshot
from hooklib.run.sender import Sender
from hooklib.run.state import RunState

Resume = bool | str | os.PathLike[str]
__tracebackhide__ = True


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

    def _keep_only(self, count: int | None, names: Sequence[str], protected: Collection[str] = ()) -> None:
        """The rule of `keep_last`, for the `names` of one tag's checkpoints with the newest first."""
        for name in names[count:] if count else ():
            if name not in protected and (path := self.path_of(name)):
                self.remove(path)


@frozen
class _Write:
    tag: str | None
    path: Location | None
    is_best: bool


class Checkpoints:
    def __init__(self, saver: Saver, state: RunState, sender: Sender, serializer: RunSerializer) -> None:
        self.saver = saver
        self._state = state
        self._sender = sender
        self._serializer = serializer
        self._best = serializer.best_saves
        self._loop_state: Callable[[], Any] | None = None
        self._at_the_top: Snapshot = {}
        self._saved_at: object = None
        self._announced: object = None  # a save that hooks have heard of, and that is not yet written
        self._unfinished: _Write | None = None  # one that the saver has been given, and that is not known to be safe

    def include(self, loop_state: Callable[[], Any]) -> None:
        """Until `close`, also save what the loop knows, such as its place in the data."""
        self._loop_state = loop_state

    def keep_the_top(self) -> None:
        """Until `forget_the_top`, checkpoints have the loop's own state as it is now, at the start of a pass."""
        self._at_the_top = self._serializer.of_the_loop()

    def forget_the_top(self) -> None:
        self._at_the_top = {}

    def save_requested(self) -> None:
        pending = self._state.pending
        self.finish_writing(wait=False)
        while pending.saves:
            tag, best = pending.pop_save()
            try:
                self._write(tag, best)
            except BaseException:
                pending.put_back_save(tag, best)
                raise
            self.finish_writing(wait=False)

    def save_last(self) -> None:
        """Save because the run is ending, unless that was just done."""
        if self.saver.has_folder and self._saved_at != self._moment():
            self._write(None, None)
        self.finish_writing(wait=True)

    def finish_writing(self, wait: bool) -> None:
        """Once the last checkpoint is safe, delete what it replaces, and tell hooks."""
        written = self._unfinished
        if written is None:
            return
        is_done = self.saver.is_done(wait)
        self._state.pending.set_writing(not is_done)
        if not is_done:
            return
        self._unfinished = None
        for path in self._best.pop_dropped():
            self.saver.remove(path)
        if not written.is_best:
            self.saver.prune(written.tag, written.path, self._best.names())
        if written.path and self._sender.can_send(CheckpointSaved):
            self._sender.send(CheckpointSaved, path=written.path)

    def finish_announcing(self) -> None:
        """After an error at `CheckpointSaved`, whose event is kept with its path, or in a write in the background."""
        if self._sender.unfinished.among(CheckpointSaved):
            self._sender.send(CheckpointSaved, path=Path())
        self.finish_writing(wait=True)

    def check_can_save(self, whole: bool = True) -> None:
        """Raise now for state that a save would refuse. A `state_dict` that raises so early is left for then."""
        loop: dict[Any, Any] = {("loop",): self._loop_state} if self._loop_state else {}
        self._serializer.check_storable(whole, loop)

    def clean_up_after_load(self) -> None:
        """A run that was killed may not have deleted all that the loaded checkpoint has replaced."""
        self._unfinished = None
        self._best.forget_missing()
        for path in self._best.pop_dropped():
            self.saver.remove(path)

    def mark_as_saved(self) -> None:
        self._saved_at = self._moment()

    def close(self) -> None:
        self._loop_state = None
        self.saver.close()

    def _write(self, tag: str | None, best: BestSave | None) -> None:
        position = self._state.position
        access = self._sender.access
        with self._state.step_clock.paused(access.device):
            self.finish_writing(wait=True)
            self._serializer.need_weights()
            scored = dict(access.averaged_weights)
            path = self.saver.next_path(tag, position.epoch, position.step)
            if path and self._announced != (path, self._moment()) and self._sender.can_send(CheckpointSaving):
                self._sender.send(CheckpointSaving, path=path)
                self._announced = (path, self._moment())
            if best:
                self._write_best(best, path, scored)
            else:
                self.saver.write(tag, path, self._snapshot)
        self._announced = None
        self._unfinished = _Write(tag, path, is_best=best is not None)
        if tag is None:
            self.mark_as_saved()

    def _write_best(self, best: BestSave, path: Location | None, scored: dict[str, Any]) -> None:
        """The checkpoint holds the ranking with itself in it, and the average as it was scored."""
        before = self._best.state_dict()
        published = self._sender.access.averaged_weights
        published.clear()
        published.update(scored)
        self._best.add(best, path, averaged=bool(scored) and self._sender.has_opened("validation"))
        try:
            self.saver.write_best(best.tag, path, self._snapshot)
        except BaseException:
            self._best.load_state_dict(before)
            raise

    def _snapshot(self) -> Snapshot:
        loop = {"loop": self._loop_state and self._loop_state()}
        return self._serializer.whole(for_a_file=True) | loop | self._at_the_top

    def _moment(self) -> object:
        history = self._state.history
        return astuple(self._state.position), len(history), history.stop_reason, self._serializer.rollbacks.count
