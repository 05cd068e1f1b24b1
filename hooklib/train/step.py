"""The training step: one batch, and the update when the window is full."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import frozen
from torch import Tensor

from hooklib.backend import gradients, scalers, trees
from hooklib.backend.data.batches import join, split
from hooklib.backend.replicas import ExtraParameters
from hooklib.core.dispatch.calling import Route
from hooklib.core.events import BackwardCompleted, BatchCompleted, BatchPrepared, LossComputed
from hooklib.run.diagnostics import SkipStreak
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.updates import Updates
from hooklib.train.objective import Extras, Objective
from hooklib.train.passes import BatchSkipped, Pass, Passes
from hooklib.train.precision import Precision
from hooklib.train.scores import Scores
from hooklib.train.window import Window

ToScore = tuple[Any, Any, Extras | None] | None  # the outputs, the targets, and what came with the loss
__tracebackhide__ = True


@frozen
class Unpassed:
    """A batch that an error has left before its gradients were added."""

    batch: Any
    is_last: bool
    prepared_by: Route | None  # the hooks that have had it, unless that was cut off too


@frozen
class Passed:
    """A batch that an error has left after its gradients were added. Without a loss, it is what `flush` had begun."""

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
        self.optimizers = [rates.optimizer for rates in updates.members]
        self._sender = run.sender
        self._wants = run.wants
        self._pending = run.pending
        self._position = run.position
        self._skips = SkipStreak("batches")
        self.passes = Passes(run, objective, precision, window)
        self._extra_parameters = ExtraParameters(run.model, self.optimizers, run.ranks) if run.ranks.size > 1 else None
        self.updates = updates
        self._objective = objective
        self._scaler = precision.scaler
        self._scores = scores
        self.zero_grad = gradients.clearer(self.optimizers)
        self.first_checks: Callable[[Extras | None], None] | None = None
        self.left: Unpassed | Passed | None = None  # by an error, for `Retry` to finish

    def train(self, batch: Any, is_last: bool, repeat: Callable[..., Pass] | None = None) -> None:
        """`repeat` makes the pass over a batch that hooks have prepared already, before an error."""
        wants = self._wants
        window = self.window
        passes = self.passes
        due = is_last or window.size + 1 >= window.length
        prepared = repeat is not None
        inputs, targets = split(batch)
        try:
            if wants[BatchPrepared] and not prepared:
                batch, inputs, targets = self._let_hooks_edit(batch, inputs, targets, is_last)
            prepared = True
            if repeat:
                loss, weight, outputs, extras = repeat(batch, inputs, targets, is_last, due)
            elif passes.are_plain and not self._wants["wrap_step"]:
                loss, weight, outputs, extras = passes.plain(batch, inputs, targets, is_last)
            else:
                loss, weight, outputs, extras = passes.wrapped(batch, inputs, targets, is_last, due)
        except BatchSkipped:
            self._pending.batch_done()
            self._skips.add(self._position.global_batch_step, self._pending.skipper)
            return
        except BaseException:
            self.left = Unpassed(batch, is_last, wants[BatchPrepared] if prepared else None)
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
            if self.first_checks or wants[BackwardCompleted] or self._pending.defer:
                due = self.let_hooks_defer(to_score, is_last, due)
            if due:
                self.update()
            if to_score or wants[BatchCompleted]:
                self.complete(loss, weight, to_score, due)
        except BaseException:
            self.left = Passed(loss, weight, _detached(to_score), is_last, due, scored and bool(self.first_checks))
            raise

    def in_scope(self, batch: Any, is_last: bool) -> None:
        """The same inside the `around("batch")` hooks."""
        self.left = Unpassed(batch, is_last, prepared_by=None)
        with self._sender.scope("batch"):
            self.left = None
            self.train(batch, is_last)

    def update(self, interrupted_at: type | None = None) -> None:
        """Unscale once, let hooks look and clip, then step."""
        scaler = self._scaler
        window = self.window
        if interrupted_at:
            applied = self.updates.go_on(interrupted_at, scaler is not None)
        else:
            if self.passes.unsynchronised:
                self.passes.synchronise()
            if window.size > 1 or window.length > 1:
                window.normalise()
            if self._extra_parameters:
                self._extra_parameters.average_gradients()
            if scaler:
                for optimizer in self.optimizers:
                    scaler.unscale_(optimizer)
            applied = self.updates.prepare(scaler is not None)
        if applied:
            for optimizer in self.optimizers:
                optimizer.step()  # not scaler.step: `prepare` has checked the gradients, after all edits
        if scaler:
            scaler.update()
            if not applied:
                scalers.hold_floor(scaler)
        window.close(self.updates.dropped_non_finite)
        self.updates.complete(applied)
        self.zero_grad()

    def flush(self) -> None:
        """Update with what has accumulated, if anything has."""
        try:
            if self.window.size:
                self.update()
        except BaseException:
            self.left = Passed()
            raise

    def _let_hooks_edit(self, batch: Any, inputs: Any, targets: Any, is_last: bool) -> tuple[Any, Any, Any]:
        event = self._sender.send(BatchPrepared, inputs=inputs, targets=targets, metadata={"is_last": is_last})
        if self._pending.skip_batch:
            raise BatchSkipped
        if event.inputs is inputs and event.targets is targets:
            return batch, inputs, targets
        batch = join(batch, event.inputs, event.targets)
        return batch, *split(batch)

    def let_hooks_defer(self, to_score: ToScore, is_last: bool, due: bool) -> bool:
        """Whether the update is still due once hooks have seen the gradients."""
        if self.first_checks:
            self.first_checks(to_score[2] if to_score else None)
            self.first_checks = None
        if self._wants[BackwardCompleted]:
            self._sender.send(BackwardCompleted, gradients_are_scaled=self._scaler is not None, optimizer_step_due=due)
        if not self._pending.defer:
            return due
        self._pending.batch_done()
        return is_last

    def complete(self, loss: Tensor, weight: Any, to_score: ToScore, updated: bool) -> None:
        if to_score and not (updated and self.updates.dropped_non_finite):
            self._scores.update_objects(*to_score)
        if self._wants[BatchCompleted]:
            self._sender.send(BatchCompleted, loss=loss, weight=weight)

    def begin(self, first_checks: Callable[[Extras | None], None]) -> None:
        """`first_checks` is told what came with the first loss, before any update."""
        self.first_checks = first_checks
        self.zero_grad()
        if self._extra_parameters:
            self._extra_parameters.equalise()


def _detached(to_score: ToScore) -> ToScore:
    copied: ToScore = trees.tree_map(lambda leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf, to_score)
    return copied
