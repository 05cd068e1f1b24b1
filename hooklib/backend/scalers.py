"""The guards that a `GradScaler` lacks."""

from __future__ import annotations

from typing import Any

import torch

from hooklib.backend import devices, gradients
from hooklib.core.errors import warn

_HOPELESS = 2.0**-24  # the smallest number of fp16. What overflows at this scale is no matter of scaling.


def unscale_for_fused(optimizer: Any) -> torch.Tensor:
    """Inside `scaler.step`, do the unscaling that a fused optimizer leaves to its kernel.

    Returns whether the scaler found an overflow, unread. The caller must then drop the gradients: a fused SGD
    whose first step overflows would otherwise keep an uninitialised momentum buffer.
    """
    if getattr(optimizer, "grad_scale", None) is not None:
        inverse = optimizer.grad_scale.to(devices.most_precise(optimizer.grad_scale.device)).reciprocal().float()
        gradients.multiply(gradients.gradients_of(gradients.parameters_of(optimizer)), inverse)
        optimizer.grad_scale = None
    return torch.as_tensor(optimizer.found_inf).sum() > 0


def unscale_ahead(scaler: Any, optimizer: Any) -> bool:
    """Unscale for another optimizer than the one that is stepping. Returns whether its `step` is still to come."""
    state = scaler._per_optimizer_states[id(optimizer)]
    if state["stage"].name == "STEPPED":  # it has overflowed, and was passed over
        return False
    if state["stage"].name == "READY":
        scaler.unscale_(optimizer)
    is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
    return bool(is_fused) or not any(state["found_inf_per_device"].values())


def forget_update(scaler: Any, device: torch.device) -> None:
    """After an update that was begun and never finished, let the scaler unscale again, at the scale that it has."""
    scaler.scale(torch.zeros((), device=device))  # it may not have been used yet
    scaler.update(scaler.get_scale())


def hold_floor(scaler: Any) -> None:
    """After an overflow, keep the scale from sinking to 0, where no update could be made again."""
    if scaler.get_scale() < _HOPELESS:
        scaler.load_state_dict(scaler.state_dict() | {"scale": 1.0})
        warn(
            "The gradients overflow even at the smallest loss scale, so those updates are skipped. "
            "Look for NaN in the data, lower the learning rate, or use bf16."
        )
