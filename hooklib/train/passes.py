"""The forward and backward pass over a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from hooklib.backend import gradients, randomness, trees
from hooklib.backend.data.batches import weight_of
from hooklib.backend.weights import preserved_values
from hooklib.core.dispatch.calling import blame, collect
from hooklib.core.dispatch.handler import Handler
from hooklib.core.events import BackwardCompleted, BatchPrepared, ForwardCompleted, LossComputed
from hooklib.run.lifecycle import Lifecycle
from hooklib.train.objective import Extras, Objective, reported
from hooklib.train.precision import Precision
from hooklib.train.window import Window

Pass = tuple[Tensor, Any, Any, Extras | None]  # the loss, the weight, the outputs, and what came with the loss
__tracebackhide__ = True


class BatchSkipped(BaseException):
    """Leaves the pass, through any wrappers, when a hook skips the batch."""


class Passes:
    def __init__(self, run: Lifecycle, objective: Objective, precision: Precision, window: Window) -> None:
        self._model = run.model
        self._sender = run.sender
        self._wants = run.wants
        self._pending = run.pending
        self._replicas = run.replicas
        self._captures = run.captures
        self._objective = objective
        self._autocast = precision.autocast
        self._is_mixed = precision.name != "fp32"
        self._scaler = precision.scaler
        self._window = window
        self._buffers = gradients.GradientBuffers() if objective.uses_cuda_graphs else None
        self.are_plain = self._replicas is None and self._buffers is None  # unless there are `wrap_step` hooks
        self.unsynchronised: tuple[Any, Any, Any] | None = None  # the last batch, if its gradients have stayed here
        self.left_gradients = False  # whether a pass that failed may have added to them

    def plain(self, batch: Any, inputs: Any, targets: Any, is_last: bool) -> Pass:
        """One pass. Each has an autocast block of its own, since a block caches the cast weights."""
        if self._is_mixed:
            with self._autocast():
                backward_loss, passed = self._forward(batch, inputs, targets, is_last)
        else:
            backward_loss, passed = self._forward(batch, inputs, targets, is_last)
        if self._pending.skip_batch:
            raise BatchSkipped
        if self._scaler:
            backward_loss = self._scaler.scale(backward_loss)
        try:
            backward_loss.backward()
        except BaseException:
            self.left_gradients = True
            raise
        return passed

    def _forward(self, batch: Any, inputs: Any, targets: Any, is_last: bool) -> tuple[Tensor, Pass]:
        """Also returns, first, the loss as it is weighted for the window."""
        window = self._window
        outputs, returned = self._objective.forward(self._model, batch, inputs)
        if self._wants[ForwardCompleted]:
            outputs = self._let_hooks_see(outputs)
        loss, extras = self._objective.loss(outputs, returned, batch, targets, window.length > 1)
        weight = weight_of(batch, targets, extras)
        divisor = window.divisor(weight, is_last) if window.size or window.weighs_first_batch else None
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
        return backward_loss, (loss, weight, outputs, extras)

    def wrapped(self, batch: Any, inputs: Any, targets: Any, is_last: bool, due: bool) -> Pass:
        """The pass inside `wrap_step` hooks and, short of an update, without traffic between DDP's ranks."""
        passes: list[Pass] = []
        wrappers = self._sender.wants["wrap_step"]
        may_accumulate = bool(wrappers) or not due or self._window.size > 0 or self._pending.defer
        replicas = self._replicas

        def forward_backward(*, sync: bool = True) -> Tensor:
            local = replicas if replicas and not (sync and (due or replicas.sharded)) else None
            with local.unsynchronised() if local else nullcontext():
                passed = self.plain(batch, inputs, targets, is_last)
            if wrappers:  # a second pass may overwrite these
                passed = self._copied(passed)
            if self._buffers and (may_accumulate or self._wants[BackwardCompleted]):
                self._buffers.take_over(gradients.parameters_of(self._sender.access.optimizers))
            passes.append(passed)
            self.unsynchronised = (batch, inputs, targets) if local else None
            return passed[0].detach()

        call: Callable[..., Any] = forward_backward
        if wrappers:
            payload = {"inputs": inputs, "targets": targets, "metadata": {"is_last": is_last}}
            event = BatchPrepared(self._sender.access, self._sender.identity(), **payload)
            for handler, wrapper in reversed(collect(wrappers, event)):
                call = functools.partial(_call_wrapper, handler, wrapper, event, call, passes)
        try:
            call()
        except (Exception, KeyboardInterrupt):
            self.left_gradients |= bool(passes)
            raise
        return passes[0]

    def synchronise(self) -> None:
        """A window has closed early. A pass that adds nothing makes the ranks exchange their gradients."""
        assert self.unsynchronised
        batch, inputs, targets = self.unsynchronised
        self.unsynchronised = None
        same_streams = randomness.preserved_randomness(self._sender.access.device, model=self._model)
        with same_streams, preserved_values([*self._model.buffers()]):
            with self._autocast():
                outputs, returned = self._objective.forward(self._model, batch, inputs)
                loss, _ = self._objective.loss(outputs, returned, batch, targets, is_weighed=False)
            (loss * 0).backward()

    def _let_hooks_see(self, outputs: Any) -> Any:
        event = self._sender.send(ForwardCompleted, outputs=outputs, captures=self._captures.take())
        if event.outputs is not outputs and self._objective.loss_fn is None:
            raise ValueError("A hook changed the outputs, but the loss was already computed. Pass a loss_fn.")
        return event.outputs

    def _copied(self, passed: Pass) -> Pass:
        """The outputs are large, and only a CUDA graph overwrites them."""
        loss, weight, outputs, extras = passed
        if self._buffers:
            outputs, extras = trees.tree_map(_copy, (outputs, extras))
        elif extras:
            extras = {**extras, **trees.tree_map(_copy, reported(extras))}
        return _copy(loss), weight, outputs, extras


def _copy(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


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
