"""The training step, and how it goes on after an error."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from attrs import evolve, frozen
from torch import Tensor

from hooklib.backend import gradients, scalers, trees
from hooklib.backend.replicas import Outsiders
from hooklib.core import events as e
from hooklib.core.errors import warn
from hooklib.core.events import BackwardCompleted, BatchCompleted, BatchPrepared, LossComputed
from hooklib.run.delivery.lapses import SkipStreak
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.updates.updates import Updates
from hooklib.train.passes import BatchSkipped, Passes
from hooklib.train.precision import Precision
from hooklib.train.scoring.objective import Extras, Objective
from hooklib.train.scoring.scores import Scores
from hooklib.train.window import Window

ToScore = tuple[Any, Any, Extras | None] | None  # the outputs, the targets, and what came with the loss
__tracebackhide__ = True


@frozen
class _Unpassed:
    """A batch that an error has left before its gradients were added."""

    batch: Any
    is_last: bool
    prepared: bool  # whether hooks have had it


@frozen
class _Passed:
    """One that it has left after that. Without a loss, it is an update that `flush` had begun."""

    loss: Tensor | None = None
    weight: Any = None
    to_score: ToScore = None
    is_last: bool = False
    due: bool = True
    unchecked: bool = False  # whether the error came from the checks of the first pass


class TrainStep:
    """Trains on one batch, and updates the weights when the window is full."""

    def __init__(
        self,
        run: Lifecycle,
        updates: Updates,
        objective: Objective,
        precision: Precision,
        scores: Scores,
        window: Window,
    ) -> None:
        self.window = window
        self._optimizers = [rates.optimizer for rates in updates.members]
        self._sender = run.sender
        self._wants = run.sender.wants
        self._table = run.sender.table
        self._orders = run.state.orders
        self._position = run.state.position
        self._skips = SkipStreak("batches")
        self._passes = Passes(run, objective, precision, window)
        self._outsiders = Outsiders(run.model, self._optimizers, run.ranks) if run.ranks.size > 1 else None
        self._updates = updates
        self._objective = objective
        self._scaler = precision.scaler
        self._scores = scores
        self._zero_grad = gradients.clearer(self._optimizers)
        self._first_checks: Callable[[Extras | None], None] | None = None
        self._left: _Unpassed | _Passed | None = None
        self._gradients: dict[Tensor, Tensor | None] = {}  # between two calls of `fit`, those of an open window

    def train(self, batch: Any, is_last: bool, prepared: bool = False) -> None:
        wants = self._wants
        window = self.window
        passes = self._passes
        due = is_last or window.size + 1 >= window.length
        again = prepared
        inputs, targets = self._objective.split(batch)
        try:
            if wants[BatchPrepared] and not prepared:
                batch, inputs, targets = self._let_hooks_edit(batch, inputs, targets, is_last)
            prepared = True
            if again:
                loss, weight, outputs, extras = passes.again(batch, inputs, targets, is_last, due)
            elif passes.are_plain and not self._table.step_wrappers:
                loss, weight, outputs, extras = passes.plain(batch, inputs, targets, is_last)
            else:
                loss, weight, outputs, extras = passes.wrapped(batch, inputs, targets, is_last, due)
        except BatchSkipped:
            self._orders.batch_done()
            self._skips.add(self._position.global_batch_step, self._orders.skipper)
            return
        except BaseException:
            self._left = _Unpassed(batch, is_last, prepared)
            raise
        loss = loss.data
        if wants[LossComputed] or not self._objective.gives_a_new_scalar:
            loss = loss.clone()  # the original may own a large buffer, or be overwritten
        window.add(loss, weight)
        to_score = (outputs, targets, extras) if extras or self._scores.has_metrics else None
        scored = False
        try:
            if to_score:
                self._scores.add_values(outputs, targets, extras, weight)
            scored = True
            if self._first_checks or wants[BackwardCompleted] or self._orders.defer:
                due = self._let_hooks_defer(to_score, is_last, due)
            if due:
                self.update()
            if to_score or wants[BatchCompleted]:
                self._complete(loss, weight, to_score, due)
        except BaseException:
            self._left = _Passed(loss, weight, _detached(to_score), is_last, due, scored and bool(self._first_checks))
            raise

    def in_scope(self, batch: Any, is_last: bool) -> None:
        """The same inside the `around("batch")` hooks."""
        self._left = _Unpassed(batch, is_last, prepared=False)
        with self._sender.scope("batch"):
            self._left = None
            self.train(batch, is_last)

    def update(self, interrupted_at: type | None = None) -> None:
        """Unscale once, let hooks look and clip, then step."""
        scaler = self._scaler
        window = self.window
        if interrupted_at:
            applied = self._updates.go_on(interrupted_at, scaler is not None)
        else:
            if self._passes.unsynchronised:
                self._passes.synchronise()
            if window.size > 1 or window.length > 1:
                window.normalise()
            if self._outsiders:
                self._outsiders.average_gradients()
            if scaler:
                for optimizer in self._optimizers:
                    scaler.unscale_(optimizer)
            applied = self._updates.prepare(scaler is not None)
        if applied:
            for optimizer in self._optimizers:
                optimizer.step()  # not scaler.step: `prepare` has checked the gradients, after all edits
        if scaler:
            scaler.update()
            if not applied:
                scalers.hold_floor(scaler)
        window.close(self._updates.dropped_non_finite)
        self._updates.complete(applied)
        self._zero_grad()

    def flush(self) -> None:
        """Update with what has accumulated, if anything has."""
        try:
            if self.window.size:
                self.update()
        except BaseException:
            self._left = _Passed()
            raise

    def _let_hooks_edit(self, batch: Any, inputs: Any, targets: Any, is_last: bool) -> tuple[Any, Any, Any]:
        event = self._sender.send(BatchPrepared, inputs=inputs, targets=targets, metadata={"is_last": is_last})
        if self._orders.skip_batch:
            raise BatchSkipped
        if event.inputs is inputs and event.targets is targets:
            return batch, inputs, targets
        batch = self._objective.join(batch, event.inputs, event.targets)
        return batch, *self._objective.split(batch)

    def _let_hooks_defer(self, to_score: ToScore, is_last: bool, due: bool) -> bool:
        """Whether the update is still due once hooks have seen the gradients."""
        if self._first_checks:
            self._first_checks(to_score[2] if to_score else None)
            self._first_checks = None
        if self._wants[BackwardCompleted]:
            self._sender.send(BackwardCompleted, gradients_are_scaled=self._scaler is not None, optimizer_step_due=due)
        if not self._orders.defer:
            return due
        self._orders.batch_done()
        return is_last

    def _complete(self, loss: Tensor, weight: Any, to_score: ToScore, updated: bool) -> None:
        if to_score and not (updated and self._updates.dropped_non_finite):
            self._scores.update_objects(*to_score)
        if self._wants[BatchCompleted]:
            self._sender.send(BatchCompleted, loss=loss, weight=weight)

    # From one `fit` to the next

    def begin(self, first_checks: Callable[[Extras | None], None]) -> None:
        """`first_checks` is told what came with the first loss, before any update."""
        self._first_checks = first_checks
        self._zero_grad()
        if self._outsiders:
            self._outsiders.equalise()

    def put_aside(self) -> None:
        """Leave the model without gradients. Those that an error has left are kept for `go_on`."""
        self._first_checks = None
        if (self._left or self.window.size) and not self._gradients:
            self._gradients = {parameter: parameter.grad for parameter in gradients.parameters_of(self._optimizers)}
        self._zero_grad()

    def forget(self) -> None:
        """Give up the open window, and whatever an error has left."""
        if self._scaler and self._left:
            scalers.forget_update(self._scaler, self._sender.access.device)
        self.window.close(drop_values=True)
        self._left = None
        self._gradients = {}
        self._passes.unsynchronised = None
        self._passes.left_gradients = False
        self._zero_grad()

    def go_on(self) -> None:
        """Finish the batch that an error has cut off, from the event at which it was."""
        for parameter, grad in self._gradients.items():
            parameter.grad = grad
        self._gradients = {}
        if isinstance(self._left, _Unpassed):
            with self._sender.scope("batch"):
                self._pass_again(self._left)
        elif self._left:
            with self._sender.scope("batch") if self._left.loss is not None else nullcontext():
                self._finish(self._left)
        self._left = None
        self._sender.unfinished.forget(e.STEP_EVENTS)

    def _pass_again(self, left: _Unpassed) -> None:
        if self._passes.left_gradients and self.window.size:
            self._give_up()
        elif not self.window.size:
            self._zero_grad()
        self._passes.left_gradients = False
        self._left = None
        self.train(left.batch, left.is_last, left.prepared)

    def _finish(self, left: _Passed) -> None:
        kind = self._sender.unfinished.among(BackwardCompleted, *e.OPTIMIZER_EVENTS, BatchCompleted)
        if kind is BatchCompleted:
            self._sender.send(BatchCompleted, loss=left.loss)
            return
        if kind is e.OptimizerStepCompleted:
            self._updates.announce()
            self._zero_grad()
        elif kind in e.OPTIMIZER_EVENTS:
            self.update(interrupted_at=kind)
        elif kind is BackwardCompleted or left.unchecked:
            due = self._let_hooks_defer(left.to_score, left.is_last, left.due)
            self._left = left = evolve(left, due=due, unchecked=False)
            if due:
                self.update()
        else:
            self._give_up()
            return
        if left.loss is not None:
            self._complete(left.loss, left.weight, left.to_score, left.due)

    def _give_up(self) -> None:
        lost = f", and the gradients of {self.window.size} batches are lost" if self.window.size else ""
        self.forget()
        self._orders.update_done()
        warn(
            f"The run is not exact: an error cut off batch {self._position.global_batch_step} where it cannot be "
            f"picked up{lost}. For the exact run, resume from a checkpoint."
        )


def _detached(to_score: ToScore) -> ToScore:
    copied: ToScore = trees.tree_map(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, to_score)
    return copied
