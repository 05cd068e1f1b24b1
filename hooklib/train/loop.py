"""The loop over epochs and batches, and where it has left off."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import frozen

from hooklib.core.errors import warn
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.saving.signals import Signals
from hooklib.run.state.position import Position
from hooklib.train.data.feed import Feed, Place
from hooklib.train.plan import Plan
from hooklib.train.row_schedule import RowSchedule
from hooklib.train.scoring.modules import SideModules
from hooklib.train.scoring.scores import Scores
from hooklib.train.step import TrainStep

_MAX_IDLE_EPOCHS = 100
__tracebackhide__ = True


@frozen
class Loop:
    run: Lifecycle
    plan: Plan
    feed: Feed
    step: TrainStep
    rows: RowSchedule
    scores: Scores
    modules: SideModules
    signals: Signals

    def __call__(self) -> None:
        run = self.run
        run.finish_events()
        if not run.state.position.awaits_the_epochs_end:
            self._between_epochs()
        idle_epochs = 0
        while not self.is_over():
            if run.enter_epoch():
                finished = self._train_epoch() or self._hooks_end_epoch()
                self.rows.after_batches(finished)  # validate and report
                run.end_epoch(cut_short=not finished)
                if run.replicas:
                    run.replicas.warn_of_drift(run.ranks)
            self._between_epochs()
            self.signals.check()
            idle_epochs = 0 if run.state.position.epoch_has_update else idle_epochs + 1
            if idle_epochs == _MAX_IDLE_EPOCHS and self.plan.max_epochs is None:
                raise ValueError(
                    f"{idle_epochs} epochs in a row made no update, so max_steps will never be reached. "
                    "See the journal."
                )

    def _between_epochs(self) -> None:
        self.rows.after_stop()
        self.run.settle()

    def _train_epoch(self) -> bool:
        """Train on the rest of the epoch. False if it is left before its end."""
        try:
            return self._pick_up() and self._train_batches()
        except Exception:
            if self.feed.has_failed and self.signals.received and self.run.ranks.size == 1:
                self._drop_the_window()  # the loader's workers have died of the signal
                self.signals.check()
            raise

    def _pick_up(self) -> bool:
        """Do what an interrupt or an error has left undone. False if the epoch is to be left here."""
        self.step.go_on()
        if self.run.state.orders.end_epoch:
            self.step.flush()
        if self.step.window.size or self.feed.is_used_up(self.run.state.position.batch):
            return True
        return self._between_updates()

    def _drop_the_window(self) -> None:
        if size := self.step.window.size:
            self.step.forget()
            self.run.state.position.take_back_batches(size)
            self.feed.note_stray()

    def _train_batches(self) -> bool:
        step = self.step
        window = step.window
        signals = self.signals
        contexts = self.run.sender.table.contexts
        position = self.run.state.position
        orders = self.run.state.orders
        history = self.run.state.history
        next_pause = self.plan.next_pause(position.step)
        for batch, is_last in self.feed.rest_of_epoch(position.epoch, position.batch):
            position.next_batch(window.size)
            if contexts["batch"]:
                step.in_scope(batch, is_last)
            else:
                step.train(batch, is_last)
            if window.size and not orders.end_epoch:
                continue  # still accumulating
            if position.step >= next_pause or orders.needs_pause or history.stop_reason or signals.needs_polling:
                step.flush()
                signals.poll(position.global_batch_step)
                if not is_last and not self._between_updates():
                    return False
                next_pause = self.plan.next_pause(position.step)
        step.flush()
        return True

    def _between_updates(self) -> bool:
        """Add the row and write the saves that are due. False if the epoch is to be left here."""
        if not self._must_leave():  # otherwise the row at the epoch's end covers this one
            self.rows.after_update()
        if not self._must_leave():  # and the saves wait for that row's hooks
            self.run.settle()
        return not self._must_leave()

    def _must_leave(self) -> bool:
        return self._hooks_end_epoch() or self.plan.is_reached(0, self.run.state.position.step)

    def _hooks_end_epoch(self) -> bool:
        return self.run.state.stopped or self.run.state.orders.end_epoch

    def is_over(self) -> bool:
        position = self.run.state.position
        if position.awaits_the_epochs_end:  # it was interrupted, so its end is still to come
            return self.plan.is_reached(position.epochs_done, 0)
        return self.run.state.stopped or self.plan.is_reached(position.epochs_done, position.step)

    def state_dict(self) -> dict[str, Any]:
        """The loop's part of a checkpoint, which `Pause.from_checkpoint` reads."""
        return {
            "feed": self.feed.state_dict(),
            "rows": self.rows.state_dict(),
            "scores": self.scores.state_dict(),
            "modules": self.modules.state_dict(),
        }

    def pause(self, random: Mapping[str, Any] | None = None) -> Pause:
        return Pause(self.feed.state_dict(), self.rows.state_dict(), self.feed.original, random)


@frozen
class Pause:
    """Where a loop has left off, for the next `fit`, whose data and limits may be others."""

    feed: Place | None = None
    rows: Mapping[str, Any] | None = None
    data: Any = None  # in this process: what the feed was reading
    random: Mapping[str, Any] | None = None  # in this process: the streams at an interrupt

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Mapping[str, Any], run: Lifecycle, scores: Scores, modules: SideModules
    ) -> Pause:
        """`scores` and `modules` get their state, and the run's position is fitted to this loop."""
        position = run.state.position
        state = checkpoint["loop"]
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
