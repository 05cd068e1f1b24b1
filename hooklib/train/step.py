"""The training step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from hooklib.backend import gradients, scalers
from hooklib.backend.randomness import preserved_randomness
from hooklib.backend.weights import preserved_values
from hooklib.core.dispatch.calling import blame, collect
from hooklib.core.dispatch.handler import Handler
from hooklib.core.events import BackwardCompleted, BatchCompleted, BatchPrepared, ForwardCompleted, LossComputed
from hooklib.run.delivery.lapses import SkipStreak
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.updates.updates import Updates
from hooklib.train.precision import Precision
from hooklib.train.scoring.objective import Extras, Objective, weight_of
from hooklib.train.scoring.scores import Scores
from hooklib.train.window import Window

Pass = tuple[Tensor, Any, Any, Extras | None]  # the loss, the weight, the outputs, and what came with the loss
__tracebackhide__ = True


class _BatchSkipped(BaseException):
    """Leaves the pass, through any wrappers, when a hook skips the batch."""


class TrainStep:
    """Trains on one batch, and updates the weights when the window is full.

    Args:
        after_first_pass: Is told what came with the first loss, before any update.
    """

    def __init__(
        self,
        run: Lifecycle,
        updates: Updates,
        objective: Objective,
        precision: Precision,
        scores: Scores,
        window: Window,
        after_first_pass: Callable[[Extras | None], None],
    ) -> None:
        self.window = window
        self._model = run.model
        self._optimizer = updates.rates.optimizer
        self._sender = run.sender
        self._wants = run.sender.wants
        self._table = run.sender.table
        self._orders = run.state.orders
        self._position = run.state.position
        self._skips = SkipStreak("batches")
        self._replicas = run.replicas
        self._captures = run.captures
        self._updates = updates
        self._objective = objective
        self._autocast = precision.autocast
        self._scaler = precision.scaler
        self._scores = scores
        self._zero_grad = gradients.clearer(self._optimizer)
        self._after_first_pass: Callable[[Extras | None], None] | None = after_first_pass
        self._unsynchronised: tuple[Any, Any, Any] | None = None  # the last batch, if its gradients have stayed here

    def __call__(self, batch: Any, is_last: bool) -> None:
        wants = self._wants
        window = self.window
        due = is_last or window.size + 1 >= window.length
        inputs, targets = self._objective.split(batch)
        try:
            if wants[BatchPrepared]:
                batch, inputs, targets = self._let_hooks_edit(batch, inputs, targets, is_last)
            if self._table.step_wrappers or self._replicas:
                loss, weight, outputs, extras = self._wrapped_pass(batch, inputs, targets, is_last, due)
            else:
                loss, weight, outputs, extras = self._forward_backward(batch, inputs, targets, is_last)
        except _BatchSkipped:
            self._orders.batch_done()
            self._skips.add(self._position.global_batch_step, self._orders.skipper)
            return
        loss = loss.data  # detached, without a trip through the dispatcher
        window.add(loss, weight)
        scored = extras or self._scores.has_metrics
        if scored:
            self._scores.add_values(outputs, targets, extras, weight)
        if self._after_first_pass:
            self._after_first_pass(extras)
            self._after_first_pass = None
        if wants[BackwardCompleted]:
            self._sender.send(BackwardCompleted, gradients_are_scaled=self._scaler is not None, optimizer_step_due=due)
        if self._orders.defer:
            self._orders.batch_done()
            due = is_last
        if due:
            self.update()
        if scored and not (due and self._updates.dropped_non_finite):
            self._scores.update_objects(outputs, targets, extras)
        if wants[BatchCompleted]:
            self._sender.send(BatchCompleted, loss=loss)

    def update(self) -> None:
        """Unscale once, let hooks look and clip, then step."""
        optimizer = self._optimizer
        scaler = self._scaler
        window = self.window
        if self._unsynchronised:
            self._synchronise(*self._unsynchronised)
        if window.size > 1 or window.length > 1:
            window.normalise()
        if scaler:
            scaler.unscale_(optimizer)
        applied = self._updates.prepare(scaler is not None)
        if applied:
            optimizer.step()  # not scaler.step: `prepare` has checked the gradients, after all edits
        if scaler:
            scaler.update()
            if not applied:
                scalers.hold_floor(scaler)
        window.close(self._updates.dropped_non_finite)
        self._updates.complete(applied)
        self._zero_grad(optimizer)

    def flush(self) -> None:
        """Update with what has accumulated, if anything has."""
        if self.window.size:
            self.update()

    def discard(self) -> None:
        """Forget a window that an error has left open."""
        self.window.close(drop_values=True)
        self._unsynchronised = None
        self._zero_grad(self._optimizer)

    def _forward_backward(self, batch: Any, inputs: Any, targets: Any, is_last: bool) -> Pass:
        """One pass. Each has an autocast block of its own, since a block caches the cast weights."""
        with self._autocast():
            outputs, returned = self._objective.forward(self._model, batch, inputs)
            if self._wants[ForwardCompleted]:
                outputs = self._let_hooks_see(outputs)
            loss, extras = self._objective.loss(outputs, returned, batch, targets)
            weight = weight_of(batch, targets, extras)
            divisor = self.window.divisor(weight, is_last)
            backward_loss = loss if divisor is None else loss / divisor
            if self._wants[LossComputed]:
                event = self._sender.send(
                    LossComputed,
                    loss=loss,
                    backward_loss=backward_loss,
                    outputs=outputs,
                    targets=targets,
                    inputs=inputs,
                    divisor=1 if divisor is None else divisor,
                )
                loss = event.loss
                backward_loss = event.backward_loss
        if self._orders.skip_batch:
            raise _BatchSkipped
        if self._scaler:
            backward_loss = self._scaler.scale(backward_loss)
        backward_loss.backward()
        return loss, weight, outputs, extras

    def _let_hooks_edit(self, batch: Any, inputs: Any, targets: Any, is_last: bool) -> tuple[Any, Any, Any]:
        event = self._sender.send(BatchPrepared, inputs=inputs, targets=targets, metadata={"is_last": is_last})
        if self._orders.skip_batch:
            raise _BatchSkipped
        if event.inputs is inputs and event.targets is targets:
            return batch, inputs, targets
        batch = self._objective.join(batch, event.inputs, event.targets)
        return batch, *self._objective.split(batch)

    def _let_hooks_see(self, outputs: Any) -> Any:
        event = self._sender.send(ForwardCompleted, outputs=outputs, captures=self._captures.take())
        if event.outputs is not outputs and self._objective.loss_fn is None:
            raise ValueError("A hook changed the outputs, but the loss was already computed. Pass a loss_fn.")
        return event.outputs

    def _wrapped_pass(self, batch: Any, inputs: Any, targets: Any, is_last: bool, due: bool) -> Pass:
        """The pass inside `wrap_step` hooks and, short of an update, without traffic between ranks."""
        passes: list[Pass] = []

        def forward_backward(*, sync: bool = True) -> Tensor:
            local = None if sync and due else self._replicas
            with local.unsynchronised() if local else nullcontext():
                passes.append(self._forward_backward(batch, inputs, targets, is_last))
            self._unsynchronised = (batch, inputs, targets) if local else None
            return passes[-1][0].detach()

        call: Callable[..., Any] = forward_backward
        if self._table.step_wrappers:
            payload = {"inputs": inputs, "targets": targets, "metadata": {"is_last": is_last}}
            event = BatchPrepared(self._sender.access, self._sender.identity(), **payload)
            for handler, wrapper in reversed(collect(self._table.step_wrappers, event)):
                call = functools.partial(_call_wrapper, handler, wrapper, event, call, passes)
        call()
        return passes[0]

    def _synchronise(self, batch: Any, inputs: Any, targets: Any) -> None:
        """A window has closed early. A pass that adds nothing makes the ranks exchange their gradients."""
        self._unsynchronised = None
        with preserved_randomness(self._sender.access.device), preserved_values(list(self._model.buffers())):
            with self._autocast():
                outputs, returned = self._objective.forward(self._model, batch, inputs)
                loss, _ = self._objective.loss(outputs, returned, batch, targets)
            (loss * 0).backward()


def _call_wrapper(
    handler: Handler,
    wrapper: Callable[..., Any],
    event: BatchPrepared,
    inner: Callable[..., Tensor],
    passes: list[Pass],
    *,
    sync: bool = True,
) -> Tensor:
    before = len(passes)
    try:
        wrapper(event, inner if sync else lambda *, sync=False: inner(sync=False))
    except Exception as error:
        blame(error, handler, event)
        raise
    if len(passes) == before:
        raise ValueError(f"{handler.name} never called forward_backward(). To leave a batch out, return skip_batch.")
    return passes[before][0].detach()
