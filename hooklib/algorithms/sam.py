"""Sharpness-aware minimisation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from hooklib import tensors
from hooklib.core import checks
from hooklib.core.events import BatchPrepared, ModelReady
from hooklib.core.hooks.hook import Hook
from hooklib.core.transformers.payload import wrap_step
from hooklib.core.transformers.routing import on


class SAM(Hook):
    """Sharpness-aware minimisation: takes each batch's gradient at the worst nearby weights, in a second pass.

    Batch-norm statistics and the reported loss are those of the first pass.

    Args:
        rho: How far away those weights are.

    >>> SAM(rho=0.1) | hl.after(epoch=5)
    SAM(rho=0.1) | after(epoch=5)
    """

    changes_weights = True

    def __init__(self, rho: float = 0.05) -> None:
        self.rho = checks.number("SAM's rho", rho)
        super().__init__(wrap_step(self._two_passes), "SAM", {"rho": rho})

    @on(ModelReady)
    def _refuse_shards(self, event: ModelReady) -> None:
        if tensors.sharded_modules(event.model):
            raise ValueError("SAM needs each rank's own whole gradient, which fully_shard never holds. Use DDP.")

    def _two_passes(self, event: BatchPrepared, forward_backward: Callable[..., Any]) -> None:
        parameters = tensors.parameters_of(event.optimizers)
        accumulated = [parameter.grad for parameter in parameters]
        tensors.drop_gradients(parameters)
        try:
            forward_backward(sync=False)
            moved = [parameter for parameter in parameters if parameter.grad is not None]
            ascent = tensors.gradients_of(moved)
        finally:
            for parameter, grad in zip(parameters, accumulated, strict=True):
                parameter.grad = grad
        # The norm cancels any loss scale. After an overflow there is no direction, so the weights stay.
        length = torch.nan_to_num(self.rho / (tensors.total_norm(ascent) + 1e-12), nan=0.0)
        tensors.multiply(ascent, length)
        with tensors.preserved_values([*moved, *event.model.buffers()]):
            steps = [step if step.is_sparse else step.nan_to_num_(0.0) for step in ascent]
            with torch.no_grad():
                for alike, their_steps in tensors.foreach_groups(moved, steps):
                    torch._foreach_add_(alike, their_steps)
            forward_backward()
