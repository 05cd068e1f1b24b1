"""The loop over epochs and batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import frozen

from hooklib.core.questions import BatchScope, EpochScope
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.signals import Signals
from hooklib.train.feed import Feed, no_batches
from hooklib.train.plan import Plan
from hooklib.train.rows import Rows
from hooklib.train.step import Step

_MAX_IDLE_EPOCHS = 100
__tracebackhide__ = True


@frozen
class Loop:
    run: Lifecycle
    plan: Plan
    feed: Feed
    move: Callable[[Any], Any] | None
    step: Step
    rows: Rows
    signals: Signals

    def __call__(self) -> None:
        run, position, idle = self.run, self.run.position, 0
        while not self.is_over():
            if position.in_epoch:
                run.open_scope(EpochScope)
            if position.in_epoch or run.start_epoch():
                whole = self._batches()
                self.rows.after_batches(whole)
                run.end_epoch(cut_short=not whole)
            self.rows.after_stop()
            run.settle()
            self.signals.check()
            idle = idle + 1 if position.step == run.epoch_began_at else 0
            if idle == _MAX_IDLE_EPOCHS and self.plan.max_epochs is None:
                raise ValueError(
                    f"{idle} epochs in a row made no update, so max_steps will never be reached. See the journal."
                )

    def is_over(self) -> bool:
        position = self.run.position
        if position.in_epoch and not position.cut_short:  # interrupted, so its end is still to come
            return self.plan.is_reached(position.epoch - 1, 0)
        return self.run.stopped or self.plan.is_reached(position.epoch - position.in_epoch, position.step)

    def _batches(self) -> bool:
        """Train on the rest of the epoch. False if `max_steps` cuts it short."""
        run, feed, step, move, signals = self.run, self.feed, self.step, self.move, self.signals
        position, orders, routes, history, window = (run.position, run.orders, run.routes, run.history, step.window)
        alone, position.cut_short = run.ranks.size == 1, False
        if self._between_updates(position.batch == feed.length, polling=False):
            return self._is_whole()
        pause = self.plan.next_pause(position.step)
        for batch in feed.batches(position.epoch, position.batch):
            feed.last = batch
            position.batch += 1
            position.global_batch_step += 1
            position.accumulation_index = window.size
            is_last = position.batch == feed.length
            window.ranks_may_differ = is_last or not feed.sizes_agree
            if routes[BatchScope]:
                with run.scope(BatchScope):
                    step(move(batch) if move else batch, is_last)
            else:
                step(move(batch) if move else batch, is_last)
            if window.size and not orders.end_epoch:
                continue
            if (
                position.step >= pause
                or orders.saves
                or orders.end_epoch
                or history.stop_reason
                or signals.received
                or not alone
            ):
                if self._between_updates(is_last, polling=True):
                    return self._is_whole()
                pause = self.plan.next_pause(position.step)
        feed.exhausted = True
        if not position.batch:
            raise no_batches("The training data")
        self._between_updates(is_last=True, polling=False)
        return True

    def _between_updates(self, is_last: bool, polling: bool) -> bool:
        """Close the window, and see to signals, rows and saves. Returns whether to leave the epoch here."""
        run = self.run
        if self.step.window.size:
            self.step.update()
        if polling:
            self.signals.poll(run.position.global_batch_step)
        if not is_last and not self._is_leaving():  # otherwise the row at the epoch's end covers this one
            self.rows.after_update()
        if not is_last and not self._is_leaving():  # and the saves wait for that row's hooks
            run.settle()
        return not is_last and self._is_leaving()

    def _is_leaving(self) -> bool:
        run = self.run
        return run.stopped or run.orders.end_epoch or self.plan.is_reached(0, run.position.step)

    def _is_whole(self) -> bool:
        return self.run.stopped or self.run.orders.end_epoch
