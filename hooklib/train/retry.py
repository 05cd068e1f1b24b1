"""Going on, at the next `fit`, with the batch that an error has cut off."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from typing import Any

from attrs import evolve
from torch import Tensor

from hooklib.backend import gradients, randomness, scalers, trees
from hooklib.backend.data.batches import split
from hooklib.core import events as e
from hooklib.core.dispatch.calling import HookDirective, Route, dispatch
from hooklib.core.dispatch.handler import Handler
from hooklib.core.errors import warn
from hooklib.core.events import BackwardCompleted, BatchCompleted, BatchPrepared, ForwardCompleted, LossComputed
from hooklib.core.hooks.state import state_of
from hooklib.run.lifecycle import Lifecycle
from hooklib.train.objective import Objective
from hooklib.train.passes import BatchSkipped, Pass
from hooklib.train.step import Passed, TrainStep, Unpassed

__tracebackhide__ = True


class Retry:
    """The step notes where an error has left it. The events that were cut off are the sender's `Unfinished`."""

    def __init__(self, run: Lifecycle, step: TrainStep, objective: Objective) -> None:
        self._step = step
        self._objective = objective
        self._sender = run.sender
        self._wants = run.wants
        self._model = run.model
        self._position = run.position
        self._pending = run.pending
        self._scaler = run.access.scaler
        self._gradients: dict[Tensor, Tensor | None] = {}  # between two calls of `fit`, those of an open window

    def put_aside(self) -> None:
        """Leave the model without gradients. Those that an error has left are kept for `go_on`."""
        self._step.first_checks = None
        if (self._step.left or self._step.window.size) and not self._gradients:
            self._gradients = {
                parameter: parameter.grad for parameter in gradients.parameters_of(self._step.optimizers)
            }
        self._step.zero_grad()

    def forget(self) -> None:
        """Give up the open window, and whatever an error has left."""
        if self._scaler and self._step.left:
            scalers.forget_update(self._scaler, self._sender.access.device)
        self._step.window.close(drop_values=True)
        self._step.left = None
        self._gradients = {}
        self._step.passes.unsynchronised = None
        self._step.passes.left_gradients = False
        self._step.zero_grad()

    def go_on(self) -> None:
        """Finish the batch that an error has cut off, from the event at which it was."""
        for parameter, grad in self._gradients.items():
            parameter.grad = grad
        self._gradients = {}
        if isinstance(self._step.left, Unpassed):
            with self._sender.scope("batch"):
                self._pass_again(self._step.left)
        elif self._step.left:
            with self._sender.scope("batch") if self._step.left.loss is not None else nullcontext():
                self._finish(self._step.left)
        self._step.left = None
        self._sender.unfinished.forget(e.STEP_EVENTS)

    def _pass_again(self, left: Unpassed) -> None:
        if self._step.passes.left_gradients and self._step.window.size:
            self._give_up()
        elif not self._step.window.size:
            self._step.zero_grad()
        self._step.passes.left_gradients = False
        self._step.left = None
        if left.prepared_by is None:
            self._step.train(left.batch, left.is_last)
        elif not self._is_skipped_now(left.batch, left.prepared_by):
            self._step.train(left.batch, left.is_last, self._repeat)

    def _is_skipped_now(self, batch: Any, prepared_by: Route) -> bool:
        """A hook that has joined since the error may leave the batch out."""
        inputs, targets = split(batch)
        newcomers = tuple(handler for handler in self._wants[BatchPrepared] if handler not in prepared_by)
        directives: list[HookDirective] = []
        event = BatchPrepared(self._sender.access, self._sender.identity(), inputs=inputs, targets=targets)
        (self._sender.agreement.dispatch if self._sender.agreement else dispatch)(newcomers, event, directives, [])
        self._sender.carry_out(directives, BatchPrepared)
        is_skipped = self._pending.skip_batch
        if is_skipped:
            self._pending.batch_done()
        return is_skipped

    def _finish(self, left: Passed) -> None:
        kind = self._sender.unfinished.among(BackwardCompleted, *e.OPTIMIZER_EVENTS, BatchCompleted)
        if kind is BatchCompleted:
            self._sender.send(BatchCompleted, loss=left.loss)
            return
        if kind is e.OptimizerStepCompleted:
            self._step.updates.announce()
            self._step.zero_grad()
        elif kind in e.OPTIMIZER_EVENTS:
            self._step.update(interrupted_at=kind)
        elif kind is BackwardCompleted or left.unchecked:
            due = self._step.let_hooks_defer(left.to_score, left.is_last, left.due)
            self._step.left = left = evolve(left, due=due, unchecked=False)
            if due:
                self._step.update()
        else:
            self._give_up()
            return
        if left.loss is not None:
            self._step.complete(left.loss, left.weight, left.to_score, left.due)

    def _give_up(self) -> None:
        lost = f", and the gradients of {self._step.window.size} batches are lost" if self._step.window.size else ""
        self.forget()
        self._pending.update_done()
        warn(
            f"The run is not exact: an error cut off batch {self._position.global_batch_step} where it cannot be "
            f"picked up{lost}. For the exact run, resume from a checkpoint."
        )

    def _repeat(self, batch: Any, inputs: Any, targets: Any, is_last: bool, due: bool) -> Pass:
        """After an error in the first attempt. What this one moves, that one had moved too, and is now moved twice."""
        number = self._sender.identity().global_batch_step
        hooks = self._hooks_of_the_first_attempt()
        before = self._side_effects(hooks)
        counts_wrappers = any(
            gate.state for wrapper in self._sender.wants["wrap_step"] for gate in wrapper.every_gate()
        )
        passed = None
        try:
            with suppress(BatchSkipped):
                passed = self._step.passes.wrapped(batch, inputs, targets, is_last, due)
        except Exception as error:
            error.add_note(
                f"Batch {number} has raised before. To leave it out, call fit again after trainer.hooks.register("
                "hl.TrainingDirective(skip_batch=True) | hl.on(hl.BatchPrepared) | hl.once())"
            )
            raise
        if counts_wrappers or self._side_effects(hooks) != before:
            warn(
                f"The run is not exact: an error cut off the pass over batch {number}, which has now drawn its random "
                "numbers or been counted twice. For the exact run, resume from a checkpoint."
            )
        if passed is None:
            raise BatchSkipped
        return passed

    def _hooks_of_the_first_attempt(self) -> list[Handler]:
        unfinished = self._sender.unfinished
        wrappers = self._sender.wants["wrap_step"]
        if unfinished.among(ForwardCompleted) and not wrappers:
            return unfinished.served(ForwardCompleted)
        if unfinished.among(LossComputed) and not wrappers:
            return [*self._wants[ForwardCompleted], *unfinished.served(LossComputed)]
        return [*wrappers, *self._wants[ForwardCompleted], *self._wants[LossComputed]]

    def _side_effects(self, hooks: list[Handler]) -> str:
        streams = randomness.capture(self._sender.access.device, self._model)
        buffers = [*self._model.buffers(), *self._objective.modules.state_dict().values()]
        return trees.fingerprint([streams, buffers, state_of(hooks).state_dict()])
