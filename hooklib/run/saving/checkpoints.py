"""When a run saves, and the `Saver` through which it does."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from attrs import astuple, evolve, frozen

from hooklib.backend.ranks import Ranks
from hooklib.backend.wrappers import is_module
from hooklib.core.directive_fields import BestSave
from hooklib.core.errors import RefusedError
from hooklib.core.events import CheckpointSaved, CheckpointSaving
from hooklib.run.saving import autosave
from hooklib.run.saving.best import Location
from hooklib.run.saving.snapshot import RunSerializer, Snapshot
from hooklib.run.sender import Sender
from hooklib.run.state import RunState

if TYPE_CHECKING:
    from hooklib.run.saving.row_weights import RowWeights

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


class LoopPart(Protocol):
    """What the loop that drives a run adds to its checkpoints."""

    def state_dict(self) -> Snapshot:
        """Further keys, such as its place in the data."""

    def is_resumable(self) -> bool:
        """Whether it could go on exactly from a checkpoint of this moment. If not, that is marked."""


@frozen
class _Save:
    tag: str | None
    best: BestSave | None = None
    is_marked: bool = False
    is_autosave: bool = False
    row: RowWeights | None = None


class Checkpoints:
    """Carries out the saves that hooks ask for, the autosaves and the last one."""

    def __init__(
        self,
        saver: Saver,
        state: RunState,
        sender: Sender,
        serializer: RunSerializer,
        ranks: Ranks,
        interval: float | None,
    ) -> None:
        self.saver = saver
        self.autosave = autosave.Autosave(interval, state.clock, ranks)
        self.owes_an_ordinary_save = False  # since the last was marked
        self._state = state
        self._sender = sender
        self._serializer = serializer
        self._ranks = self._all_ranks = ranks
        self._best = serializer.best_saves
        self._loop: LoopPart | None = None
        self._rows: dict[str | None, RowWeights] = {}  # by the tag of a pending save
        self._is_alone = False  # whether other ranks, and hooks, have no more say
        self._has_saved_alone = False  # and the other ranks have yet to hear of it
        self._saved_at: object = None
        self._last: tuple[object, str] | None = None  # the moment and the name of the last without a tag
        self._progress_saved: object = self._progress()
        self._announced: object = None  # a save that hooks have heard of, and that is not yet written
        self._unfinished: tuple[_Save, Location | None] | None = None  # given to the saver, and not known to be safe

    def include(self, loop: LoopPart) -> None:
        """Until `close`, also save what this loop knows."""
        self._loop = loop

    @contextmanager
    def around_a_row(self, saves_wait: bool) -> Iterator[None]:
        """Keep the weights of the row that is added in here, for a best save, or for any if the `saves_wait`."""
        pending = self._state.pending
        before = {tag: pending.best_saves.get(tag) for tag in pending.saves}
        yield
        if not pending.saves or not self.saver.has_folder or not is_module(self._sender.access.model):
            return
        from hooklib.run.saving.row_weights import RowWeights

        position = self._state.position
        take = functools.cache(functools.partial(RowWeights.take, self._sender.access, position.epoch, position.step))
        for tag in pending.saves:
            best = pending.best_saves.get(tag)
            if (best or saves_wait) and (tag not in before or best != before[tag]):
                self._rows[tag] = take(best is not None and best.weights == "average")

    def waits_for_a_row_at(self, step: int) -> bool:
        return any(row.step == step for row in self._rows.values())

    def has_an_earlier_rows_best(self) -> bool:
        """Whether a row before the last update still waits for its `SaveBest`, which the next row would push out."""
        rows = [self._rows[tag] for tag in self._state.pending.best_saves if tag in self._rows]
        return any(row.step != self._state.position.step for row in rows)

    def save_requested(self, marked: bool = False) -> None:
        pending = self._state.pending
        self.finish_writing(wait=False)
        while pending.saves:
            tag, best = pending.pop_save(first=self._rows)
            row = self._rows.pop(tag, None)
            try:
                self._write(_Save(tag, best, marked or self._would_be_marked(), row=row))
            except BaseException:
                pending.put_back_save(tag, best)
                self._rows |= {tag: row} if row else {}
                raise
            self.finish_writing(wait=False)

    def save_if_due(self, may_skip: bool, may_autosave: Callable[[], bool]) -> None:
        """At a point to resume from: the ordinary save that follows a marked one, or else the autosave."""
        if self.owes_an_ordinary_save:
            self._write(_Save(None))
        elif self.autosave.is_due(may_skip) and self._progress() != self._progress_saved and may_autosave():
            self._write(_Save(autosave.TAG, is_autosave=True))
        self.finish_writing(wait=False)

    def save_last(self, marked: bool = False) -> None:
        """Save because the run is ending, unless that was just done."""
        if self.saver.has_folder and self._saved_at != self._moment():
            self._write(_Save(None, is_marked=marked or self._would_be_marked()))
        self.finish_writing(wait=True)

    def save_any_progress(self, marked: bool = False) -> None:
        """The same, but only if there have been updates since the last checkpoint."""
        if self._progress() != self._progress_saved:
            self.save_last(marked)

    @contextmanager
    def saving_before_a_refusal(self) -> Iterator[None]:
        """For a block that all ranks leave alike."""
        try:
            yield
        except RefusedError:
            if self.saver.has_folder and not self._sender.is_open("validation"):
                self.save_any_progress(marked=True)
            raise

    def save_alone(self) -> None:
        """The loop may have been left by an exception, and on this rank only. So all is marked, and nobody is asked."""
        saver: Any = self.saver
        if not saver.has_folder:
            return
        self._is_alone = self._ranks.size > 1
        self._ranks = Ranks()
        if saver.go_on_alone():
            self._has_saved_alone = self._is_alone
            self.finish_writing(wait=True)
            self.save_requested(marked=True)
            self.save_any_progress(marked=True)
            self.finish_writing(wait=True)

    def rejoin(self) -> None:
        """Before the run goes on, tell the other ranks what rank 0 has saved alone."""
        pending = self._state.pending
        marks = self.owes_an_ordinary_save, self._progress_saved, self._saved_at, self._last
        news = self._ranks.on_first(lambda: self._has_saved_alone and (marks, self._best.standing(), pending.saves))
        self._has_saved_alone = False
        if not news or self._ranks.rank == 0:
            return
        marks, standing, still_wanted = news
        self.owes_an_ordinary_save, self._progress_saved, self._saved_at, self._last = marks
        self._best.adopt(standing)
        for tag in [tag for tag in pending.saves if tag not in still_wanted]:
            pending.pop_save(first=[tag])
            self._rows.pop(tag, None)
        self._unfinished = None
        pending.set_writing(False)

    def try_the_last_save(self) -> None:
        """Raise now what the last save would raise, where that could no longer reach the user."""
        saver: Any = self.saver
        position = self._state.position
        self.finish_writing(wait=True)
        path = saver.next_path(None, position.epoch, position.step)
        saver.try_a_write(path, functools.partial(self._snapshot, _Save(None)))

    def finish_writing(self, wait: bool) -> None:
        """Once the last checkpoint is safe, delete what it replaces, and tell hooks."""
        if self._unfinished is None:
            return
        save, path = self._unfinished
        is_done = self.saver.is_done(wait)
        self._state.pending.set_writing(not is_done)
        if not is_done:
            return
        self._unfinished = None
        if not save.is_marked:
            self._best.rely_on_these()
        for dropped in self._best.pop_dropped():
            self.saver.remove(dropped)
        if not save.best:
            self.saver.prune(save.tag, path, self._best.names() | self._state.phases.files())
        if path and self._sender.can_send(CheckpointSaved) and not self._is_alone:
            self._sender.send(CheckpointSaved, path=path)

    def finish_announcing(self) -> None:
        """After an error at `CheckpointSaved`, whose event is kept with its path, or in a write in the background."""
        if self._sender.unfinished.among(CheckpointSaved):
            self._sender.send(CheckpointSaved, path=Path())
        self.finish_writing(wait=True)

    def check_can_save(self, whole: bool = True) -> None:
        """Raise now for state that a save would refuse. A `state_dict` that raises so early is left for then."""
        self._serializer.check_storable(whole, self._loop.state_dict if self._loop else dict)

    def start_from(self, snapshot: Mapping[str, Any]) -> None:
        """After a load. A run that was killed may not have deleted all that this checkpoint has replaced."""
        self._unfinished = None
        self._rows = {}
        if snapshot.get("owed"):
            from hooklib.run.saving.row_weights import RowWeights

            self._rows = {tag: RowWeights.load(self._sender.access, saved) for tag, saved in snapshot["owed"]}
        self.owes_an_ordinary_save = False
        self._progress_saved = self._progress()
        self.autosave.restart()
        self._best.forget_missing()
        self._best.rely_on_these()
        for path in () if self._state.phases.finished else self._best.pop_dropped():
            self.saver.remove(path)

    def mark_as_saved(self, path: Location | None) -> None:
        self._saved_at = self._moment()
        self._last = self._moment(), Path(str(path)).name

    def name_of_this_moment(self) -> str | None:
        """Of a checkpoint that holds it, marked or not."""
        return self._last[1] if self._last and self._last[0] == self._moment() else None

    def close(self) -> None:
        self._loop = None
        self._ranks = self._all_ranks
        self._is_alone = False
        self.saver.close()

    def _would_be_marked(self) -> bool:
        return self._loop is not None and not self._loop.is_resumable()

    def _write(self, save: _Save) -> None:
        access = self._sender.access
        place = save.row or self._state.position
        with self._state.step_clock.paused(access.device):
            self.finish_writing(wait=True)
            if not save.is_autosave and not self._is_alone:  # the clock must not make hooks look sooner
                self._serializer.need_weights()
            scored = dict(access.averaged_weights)
            path = self.saver.next_path(save.tag, place.epoch, place.step)
            self._announce(path)
            if save.best:
                self._write_best(save, path, scored)
            else:
                self.saver.write(save.tag, path, functools.partial(self._snapshot, save))
        self._announced = None
        self._unfinished = evolve(save, row=None), path
        self._progress_saved = self._progress()
        self.owes_an_ordinary_save = save.is_marked
        if not save.is_marked:
            self.autosave.restart()
        if save.tag is None and (save.row is None or save.row.step == self._state.position.step):
            self._last = self._moment(), Path(str(path)).name
            self._saved_at = self._saved_at if save.is_marked else self._moment()

    def _announce(self, path: Location | None) -> None:
        is_news = self._announced != (path, self._moment())
        if path and is_news and self._sender.can_send(CheckpointSaving) and not self._is_alone:
            self._sender.send(CheckpointSaving, path=path)
            self._announced = (path, self._moment())

    def _write_best(self, save: _Save, path: Location | None, scored: dict[str, Any]) -> None:
        """The checkpoint holds the ranking with itself in it, and the average as it was scored."""
        assert save.best
        before = self._best.state_dict()
        published = self._sender.access.averaged_weights
        published.clear()
        published.update(scored)
        has_an_average = bool(save.row.averaged if save.row else scored)
        was_scored = save.best.weights == "average" if save.best.weights else self._sender.has_opened("validation")
        self._best.add(save.best, path, averaged=has_an_average and was_scored)
        try:
            self.saver.write_best(save.best.tag, path, functools.partial(self._snapshot, save))
        except BaseException:
            self._best.load_state_dict(before)
            raise

    def _snapshot(self, save: _Save) -> Snapshot:
        snapshot: Snapshot = self._serializer.whole(for_a_file=True) | {"loop": None}
        snapshot |= self._loop.state_dict() if self._loop else {}
        snapshot |= {"resumable": not save.is_marked, "autosave": save.is_autosave}
        given = snapshot, self._sender.access, self._ranks
        if self._rows:
            snapshot["owed"] = [[tag, row.apart_from(*given)] for tag, row in self._rows.items()]
        if save.row:
            save.row.put_into(*given, with_average=bool(save.best) or save.row.step != self._state.position.step)
        return snapshot

    def _moment(self) -> object:
        history = self._state.history
        counts = len(history), self._serializer.rollbacks.count, len(self._state.phases.ended)
        return astuple(self._state.position), history.stop_reason, counts

    def _progress(self) -> object:
        """It moves with each update. In a run that sees none, or not all, it moves with each epoch and row."""
        position = self._state.position
        if self._serializer.counts_all_updates:
            return position.attempts
        return position.attempts, position.epochs_done, position.global_batch_step, len(self._state.history)
