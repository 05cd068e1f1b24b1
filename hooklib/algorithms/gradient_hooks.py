"""Hooks that look at, or edit, the gradients of an update."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from hooklib import tensors
from hooklib.core import checks
from hooklib.core.directives import TrainingDirective, skip_step, stop
from hooklib.core.events import GradientsUnscaled, LossComputed, TrainingEvent
from hooklib.core.hooks.hook import TrainerHook
from hooklib.core.transformers.routing import on, priority


class SkipNonFinite(TrainerHook):
    """Skips an update whose gradients are not finite, and stops the run if that goes on.

    The loss of a skipped update stays out of the means. It reads from the device once an update.

    Args:
        max_in_a_row: It stops after more skips in a row than this. An overflow from which a loss scaler can still
            back off does not count.

    >>> broken = [(torch.full((2, 4), torch.nan), torch.tensor([0, 1]))]
    >>> trainer = hl.Trainer(model, optimizer, loss_fn, hooks=[SkipNonFinite()], progress=False)
    >>> print(trainer.fit(train + broken, max_epochs=1).decisions[0])
    epoch 1  step 3  SkipNonFinite  skip the update: the gradient norm is nan
    """

    trigger = (GradientsUnscaled,)
    decides = ("skip_optimizer_step", "stop_after_step")

    _losses: list[torch.Tensor]

    def __init__(self, max_in_a_row: int = 10) -> None:
        self.max_in_a_row = checks.whole_number("SkipNonFinite's max_in_a_row", max_in_a_row)
        self.parameters = {"max_in_a_row": max_in_a_row}
        self.reset()

    def __call__(self, event: GradientsUnscaled, /) -> list[TrainingDirective] | None:
        norm = float(event.reduced_summary["grad_norm"])
        losses = self._losses
        self._losses = []
        if norm < float("inf"):
            self.in_a_row = 0
            return None
        scaler = event.access.scaler
        can_back_off = scaler and scaler.get_scale() > 1 and all(loss.isfinite() for loss in losses)
        if not can_back_off:
            self.in_a_row += 1
        skip = skip_step(f"the gradient norm is {norm}")
        if self.in_a_row <= self.max_in_a_row:
            return [skip]
        return [skip, stop(f"the gradients were not finite in {self.in_a_row} updates in a row")]

    @priority(float("inf"))
    @on(LossComputed, optional=True)
    def _keep_loss(self, event: LossComputed) -> None:
        if event.access.scaler:
            self._losses = [*self._losses[-255:], event.loss.detach().clone()]

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self.in_a_row}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.in_a_row = state["in_a_row"]
        self._losses = []

    def reset(self) -> None:
        self.in_a_row = 0
        self._losses = []


class GradientNoise(TrainerHook):
    """Adds Gaussian noise with the standard deviation `std` to the true gradients, before clipping.

    >>> GradientNoise(std=0.01) | hl.until(epoch=10)
    GradientNoise(std=0.01) | until(epoch=10)
    """

    trigger = (GradientsUnscaled,)
    decides = ()
    changes_weights = True

    def __init__(self, std: float) -> None:
        self.std = checks.number("GradientNoise's std", std)
        self.parameters = {"std": std}

    def __call__(self, event: TrainingEvent, /) -> None:
        grads = tensors.gradients_of(tensors.parameters_of(event.optimizers))
        dense = [grad._values() if grad.is_sparse else grad for grad in grads]
        if not dense:
            return
        if event.identity is None or event.identity.world_size == 1:
            noise = [torch.randn_like(grad) for grad in dense]
        else:  # every rank must add the same noise, whatever its own random stream is at
            generator = torch.Generator(dense[0].device).manual_seed(event.identity.attempted_updates)
            drawn = (torch.randn(g.shape, generator=generator, dtype=g.dtype, device=g.device) for g in dense)
            noise = list(map(tensors.sharded_like, dense, drawn))
        for alike, their_noise in tensors.foreach_groups(dense, noise):
            torch._foreach_add_(alike, their_noise, alpha=self.std)
