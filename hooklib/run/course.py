"""`Course`: the one loop under `Trainer`, `run.epochs`, `run.steps` and `run.batches`."""

from __future__ import annotations

import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from hooklib.core.errors import warn
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.signals import Signalled, Signals

Item = tuple[Any, bool]  # what a pass works on, and whether it is known to be the epoch's last
_MAX_IDLE_EPOCHS = 100
__tracebackhide__ = True


def _nothing() -> None:
    pass


def _no_rows() -> float:
    return math.inf


class Course:
    """Knows the limits, the points at which it is safe to save or leave, and the way out.

    Its clients go through `epochs()`, and in each epoch through `passes(...)`, all inside `to_the_end()`.
    """

    def __init__(
        self,
        run: Lifecycle,
        signals: Signals,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        max_passes: int | None = None,
    ) -> None:
        self.signals = signals
        self.cut_short = False  # whether a limit has ended the epoch in hand before its data did
        self._run = run
        self._position = run.position
        self._max_epochs = math.inf if max_epochs is None else max_epochs
        self._max_steps = math.inf if max_steps is None else max_steps
        self._max_passes = math.inf if max_passes is None else max_passes
        self._goes_by_steps = max_epochs is None

    def is_over(self) -> bool:
        position = self._position
        if position.epochs_done >= self._max_epochs:
            return True
        if position.awaits_the_epochs_end:  # it was interrupted, so its end is still to come
            return False
        return self._run.stopped or self._is_at_a_limit()

    def is_beyond_its_limit(self) -> bool:
        """Whether a later loop, with a higher one, has taken the run on from its end."""
        position = self._position
        counts = position.epoch, position.step, position.passes or 0
        return any(map(operator.gt, counts, (self._max_epochs, self._max_steps, self._max_passes)))

    def say_nothing_is_left(self, owner: str) -> None:
        """`owner` is what users call the object that has `clear_stop`."""
        where = f"epoch {self._position.epoch}, step {self._position.step}"
        if self._run.stopped:
            message = (
                f"The run has stopped: {self._run.history.stop_reason}. To go on, call {owner}.clear_stop() first."
            )
        else:
            message = (
                f"There is nothing to do: the run is at {where}, and the limits are totals. Raise the limit, "
                "or for a new run choose another checkpoint_dir."
            )
        warn(message)

    def is_in_the_last_epoch(self) -> bool:
        return self._run.stopped or self._position.epoch >= self._max_epochs or self._is_at_a_limit()

    def epochs(self, after_each: Callable[[], None] = _nothing) -> Iterator[int]:
        """The number of each epoch that is to be trained. `after_each` comes before the saves between two epochs."""
        run = self._run
        position = self._position
        if not position.awaits_the_epochs_end:
            after_each()
            run.run_pending()
        idle_epochs = 0
        while not self.is_over():
            self.cut_short = False
            if run.enter_epoch():
                yield position.epoch
                if not run.is_running:
                    return
                run.end_epoch(self.cut_short)
            after_each()
            run.run_pending()
            self.signals.check()
            if not self.is_over():  # or else the last checkpoint follows
                run.save_if_due()
            idle_epochs = 0 if position.epoch_has_update else idle_epochs + 1
            if idle_epochs == _MAX_IDLE_EPOCHS and self._goes_by_steps:
                raise ValueError(
                    f"{idle_epochs} epochs in a row made no update, so max_steps will never be reached. "
                    "See the journal."
                )

    def passes(
        self,
        items: Iterable[Item],
        gradients_wait: Callable[[], bool],
        add_due_row: Callable[[], float] = _no_rows,
        is_used_up: bool = False,
    ) -> Iterator[Item]:
        """Each of the `items`. Between two of them come signals, stops, rows, rollbacks and saves, in that order.

        Args:
            items: What is left of the epoch. Nothing is taken from it ahead of time.
            gradients_wait: Tells whether an update is under way, so that this is no safe point.
            add_due_row: Adds the loop's own row, if one is due. It returns the step of the next.
            is_used_up: Whether no item is known to be left. The epoch's end then follows, which is a safe point too.
        """
        run = self._run
        position = self._position
        pending = run.pending
        history = run.history
        signals = self.signals
        autosave = run.checkpoints.autosave
        next_pause: float | None = 0
        if not is_used_up and not gradients_wait():
            next_pause = self._pause(add_due_row)
        if next_pause is None:
            return
        for item in items:
            yield item
            is_due = position.step >= next_pause or pending.needs_pause or history.stop_reason or signals.needs_polling
            if not (is_due or (autosave.is_on and time.monotonic() >= autosave.not_before)) or gradients_wait():
                continue
            if not run.is_running:
                return
            if signals.needs_polling:
                signals.poll()
            if not item[1] and (next_pause := self._pause(add_due_row)) is None:
                return
        self.cut_short = (self._position.passes or 0) >= self._max_passes and not run.stopped

    @contextmanager
    def to_the_end(self, left_early: bool = False) -> Iterator[None]:
        """Finish the run after the block, in the way that the block ended."""
        try:
            with self._run.finishing(left_early):
                try:
                    yield
                except Signalled as signalled:
                    self.interrupt(signalled.with_traceback(None))  # from Python 3.12, that holds a cycle
        finally:
            self.signals.restore()

    def interrupt(self, signalled: Signalled, marked: bool = False) -> NoReturn:
        """Save, clean up, and raise what the signal stands for."""
        run = self._run
        try:
            run.run_pending(marked)
            run.save_last(marked)
        finally:
            run.finish(error=signalled.outcome())
            self.signals.restore()
        self.signals.pass_on()
        raise signalled.outcome() from None  # kept in a variable, it would form a cycle with its traceback

    def _pause(self, add_due_row: Callable[[], float]) -> float | None:
        """Add the row and write the saves that are due. Returns the step of the next pause, or None to leave."""
        next_row = math.inf
        if not self._must_leave():  # otherwise the row at the epoch's end covers this one
            next_row = add_due_row()
        if not self._must_leave():  # and the saves wait for that row's hooks
            self._run.run_pending()
        if not self._must_leave():
            self._run.save_if_due(may_skip=True)
            return min(next_row, self._max_steps)
        self.cut_short = not self._hooks_end_the_epoch()
        return None

    def _must_leave(self) -> bool:
        return self._hooks_end_the_epoch() or self._position.step >= self._max_steps

    def _hooks_end_the_epoch(self) -> bool:
        return self._run.stopped or self._run.pending.end_epoch

    def _is_at_a_limit(self) -> bool:
        return self._position.step >= self._max_steps or (self._position.passes or 0) >= self._max_passes
