"""The training step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from hooklib.backend import gradients, randomness, scalers, weights
from hooklib.core.dispatch import ask, blame
from hooklib.core.events import BackwardCompleted, BatchCompleted, BatchPrepared, ForwardCompleted, LossComputed
from hooklib.core.questions import StepWrapping
from hooklib.run.updates import Updates
from hooklib.train.objective import Objective, weight_of
from hooklib.train.precision import Precision
from hooklib.train.scores import Scores
from hooklib.train.window import Window

__tracebackhide__ = True
Pass = tuple[Tensor, Any, Any, Any]  # the loss, the weight, the outputs, and the mapping that the loss came in


class _BatchSkipped(BaseException):
    """Leaves the pass, through any wrappers, when a hook skips the batch after it has begun."""


class Step:
    def __init__(
        self, updates: Updates, objective: Objective, precision: Precision, scores: Scores, accumulate: int
    ) -> None:
        self.run = run = updates.run
        self.model, self.objective, self.scores = run.model, objective, scores
        self.autocast, self.scaler = precision.autocast, precision.scaler
        self.updates, self.optimizer = updates, run.access.optimizer
        self.window = Window(accumulate, self.optimizer, scores.means, run.ranks)
        self._zero_grad = gradients.clearer(self.optimizer)
        self.before_first_update: Callable[[Any], None] | None = None
        self._unsynchronised: Any = None  # the last batch, if its gradients have stayed on this rank

    def __call__(self, batch: Any, is_last: bool) -> None:
        """Train on one batch, and update the weights if it fills the window."""
        run, window = self.run, self.window
        routes, orders = run.routes, run.orders
        inputs, targets = self.objective.split(batch)
        if routes[BatchPrepared]:
            event = run.send(BatchPrepared, inputs=inputs, targets=targets, metadata={"is_last": is_last})
            if event.inputs is not inputs or event.targets is not targets:
                batch = self.objective.join(batch, event.inputs, event.targets)
                inputs, targets = self.objective.split(batch)
        due = is_last or window.size + 1 >= window.length
        try:
            if orders.skip_batch:
                raise _BatchSkipped
            forward_backward = self._wrapped if routes[StepWrapping] or run.replicas else self._pass
            loss, weight, outputs, extras = forward_backward(batch, inputs, targets, due)
        except _BatchSkipped:
            orders.skip_batch = orders.defer = False
            return
        loss = loss.data  # detached, without a trip through the dispatcher
        window.add(loss, weight)
        scored = extras or self.scores.has_metrics
        if scored:
            self.scores.add_values(outputs, targets, extras, weight)
        if self.before_first_update:
            self.before_first_update(extras)
        if routes[BackwardCompleted]:
            run.send(BackwardCompleted, gradients_are_scaled=self.scaler is not None, optimizer_step_due=due)
        updating, orders.defer = is_last or (due and not orders.defer), False
        if updating:
            self.update()
        if scored and not (updating and self.updates.spoiled):
            self.scores.update_objects(outputs, targets, extras)
        if routes[BatchCompleted]:
            run.send(BatchCompleted, loss=loss)

    def update(self) -> None:
        """Unscale once, let hooks look and clip, then step."""
        optimizer, scaler = self.optimizer, self.scaler
        if self._unsynchronised is not None:
            self._synchronise()
        self.window.normalise()
        if scaler:
            scaler.unscale_(optimizer)
        applied = self.updates.prepare(scaler is not None)
        if applied:
            optimizer.step()  # not scaler.step: `prepare` has checked the gradients, after all edits
        if scaler:
            scaler.update()
            if not applied:
                scalers.hold_floor(scaler)
        self.window.close(drop_values=self.updates.spoiled)
        self.updates.complete(applied)
        self._zero_grad(optimizer)

    def _pass(self, batch: Any, inputs: Any, targets: Any, due: bool) -> Pass:
        """Forward and backward. Each pass has an autocast block of its own, which caches the cast weights."""
        if self.autocast is None:
            backward_loss, result = self._forward(batch, inputs, targets)
        else:
            with self.autocast():
                backward_loss, result = self._forward(batch, inputs, targets)
        (self.scaler.scale(backward_loss) if self.scaler else backward_loss).backward()
        return result

    def _forward(self, batch: Any, inputs: Any, targets: Any) -> tuple[Tensor, Pass]:
        run, objective = self.run, self.objective
        outputs, returned = objective.forward(self.model, batch, inputs)
        if run.routes[ForwardCompleted]:
            left = run.send(ForwardCompleted, outputs=outputs, captures=run.captures.take()).outputs
            if left is not outputs and objective.loss_fn is None:
                raise ValueError("A hook changed the outputs, but the loss was already computed. Pass a loss_fn.")
            outputs = left
        loss, extras = objective.loss(outputs, returned, batch, targets)
        weight = weight_of(batch, targets, extras)
        divisor = self.window.divisor(weight)
        backward_loss = loss if divisor is None else loss / divisor
        if run.routes[LossComputed]:
            payload = {
                "outputs": outputs,
                "targets": targets,
                "inputs": inputs,
                "divisor": 1 if divisor is None else divisor,
            }
            event = run.send(LossComputed, loss=loss, backward_loss=backward_loss, **payload)
            loss, backward_loss = event.loss, event.backward_loss
        if run.orders.skip_batch:
            raise _BatchSkipped
        return backward_loss, (loss, weight, outputs, extras)

    def _wrapped(self, batch: Any, inputs: Any, targets: Any, due: bool) -> Pass:
        """The pass inside `wrap_step` hooks and, short of an update, without traffic between ranks."""
        run, passes = self.run, list[Pass]()

        def forward_backward(*, sync: bool = True) -> Tensor:
            local = run.replicas if not (sync and due) else None
            with local.unsynchronised() if local else nullcontext():
                passes.append(self._pass(batch, inputs, targets, due))
            self._unsynchronised = (batch, inputs, targets) if local else None
            return passes[-1][0].detach()

        call: Callable[..., Any] = forward_backward
        wrappers = ask(run.routes[StepWrapping], StepWrapping(run.access, run.identity()))
        for handler, wrapper in reversed(wrappers):
            event = BatchPrepared(run.access, run.identity(), inputs=inputs, targets=targets)
            call = functools.partial(_call_wrapper, handler, wrapper, event, call, passes)
        call()
        return passes[0]

    def _synchronise(self) -> None:
        """A window has closed early. A pass that adds nothing makes the ranks exchange their gradients."""
        (batch, inputs, targets), self._unsynchronised = self._unsynchronised, None
        with randomness.preserved(self.run.access.device), weights.preserved(list(self.model.buffers())):
            with self.autocast() if self.autocast else nullcontext():
                loss, _ = self.objective.loss(*self.objective.forward(self.model, batch, inputs), batch, targets)
            (loss * 0).backward()

    def discard(self) -> None:
        """Forget a window that an error has left open."""
        self.window.close(drop_values=True)
        self._unsynchronised = None
        self._zero_grad(self.optimizer)


def _call_wrapper(
    handler: Any, wrapper: Any, event: BatchPrepared, inner: Any, passes: list[Pass], *, sync: bool = True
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
