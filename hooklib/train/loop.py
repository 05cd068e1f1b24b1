"""`Trainer`'s loop over epochs and batches, and where it has left off."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import frozen

from hooklib.backend.data.feed import Feed, Place
from hooklib.core.errors import warn
from hooklib.run.course import Course
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.state import Position
from hooklib.train.objective import SideModules
from hooklib.train.retry import Retry
from hooklib.train.rows import RowSchedule
from hooklib.train.scores import Scores
from hooklib.train.step import TrainStep

__tracebackhide__ = True


@frozen
class Loop:
    run: Lifecycle
    course: Course
    feed: Feed
    step: TrainStep
    retry: Retry
    rows: RowSchedule
    scores: Scores
    modules: SideModules

    def __call__(self) -> None:
        self.run.finish_events()
        self.rows.add_baseline()
        for _ in self.course.epochs(self._after_an_epoch):
            try:
                self._train_batches()
            except Exception:
                self._stop_if_the_workers_died()
                raise
            self.rows.after_batches(whole_epoch=not self.course.cut_short)  # validate and report

    def _train_batches(self) -> None:
        step = self.step
        window = step.window
        wants = self.run.wants
        position = self.run.position
        pending = self.run.pending
        self.retry.go_on()
        if pending.end_epoch:
            step.flush()
        batches = self.feed.rest_of_epoch(position.epoch, position.batch)
        is_used_up = self.feed.is_used_up(position.batch)
        for batch, is_last in self.course.passes(batches, lambda: window.size > 0, self.rows.add_due_row, is_used_up):
            position.next_batch(window.size)
            if wants["batch"]:
                step.in_scope(batch, is_last)
            else:
                step.train(batch, is_last)
            if pending.end_epoch:
                step.flush()
        step.flush()

    def _after_an_epoch(self) -> None:
        if self.run.replicas and self.run.position.epoch:
            self.run.replicas.check_for_drift(self.run.ranks)
        self.rows.after_stop()

    def _stop_if_the_workers_died(self) -> None:
        """A signal to the whole job may have killed the loader's workers. The last whole update is then saved."""
        signals = self.course.signals
        if self.feed.has_failed and signals.received and self.run.ranks.size == 1:
            if size := self.step.window.size:
                self.retry.forget()
                self.run.position.take_back_batches(size)
                self.feed.mark_as_inexact()
            signals.check()

    def state_dict(self) -> dict[str, Any]:
        """The loop's part of a checkpoint, which `LoopState.from_checkpoint` reads."""
        state = {
            "feed": self.feed.state_dict(),
            "rows": self.rows.state_dict(),
            "scores": self.scores.state_dict(),
            "modules": self.modules.state_dict(),
        }
        return {"loop": state}

    def is_resumable(self) -> bool:
        """It saves only between updates."""
        return True

    def left_off(self, random: Mapping[str, Any] | None = None) -> LoopState:
        return LoopState(self.feed.state_dict(), self.rows.state_dict(), self.feed.original, random)


@frozen
class LoopState:
    """Where a loop has left off, for the next `fit`, whose data and limits may be others."""

    feed: Place | None = None
    rows: Mapping[str, Any] | None = None
    data: Any = None  # in this process: what the feed was reading
    random: Mapping[str, Any] | None = None  # in this process: the streams at an interrupt

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Mapping[str, Any], run: Lifecycle, scores: Scores, modules: SideModules
    ) -> LoopState:
        """`scores` and `modules` get their state, and the run's position is fitted to this loop."""
        position = run.position
        state = checkpoint.get("loop")
        if state is None:
            if position.in_epoch:
                warn(f"A hand-written loop saved this checkpoint inside epoch {position.epoch}, which starts again.")
            position.go_to_batch(0)
            return cls()
        scores.load_state_dict(state["scores"])
        modules.load_state_dict(state.get("modules", {}))
        if checkpoint["world_size"] == run.ranks.size:
            return cls(state["feed"], state["rows"])
        position.go_to_batch(position.batch * checkpoint["world_size"] // run.ranks.size)
        return cls(state["feed"] | {"batches": None, "loader": None}, state["rows"])

    def place_in(self, data: Any, position: Position) -> Place | None:
        """What a feed over `data` needs in order to go on."""
        if self.feed is None or self.data is None:
            return self.feed
        if not position.in_epoch:
            return {"seed": self.feed["seed"]}  # the loader is still as the last epoch left it
        return {**self.feed, "goes_on": data is self.data and isinstance(data, Iterator)}
