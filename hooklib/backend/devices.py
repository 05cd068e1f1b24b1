"""Putting modules and optimizer state on a device."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hooklib.backend.gradients import parameters_of


def move_modules(modules: Iterable[nn.Module], device: torch.device, leaving: Collection[nn.Module] = ()) -> None:
    """Like `module.to(device)`, but each parameter stays the object that optimizers and tied layers hold."""
    for module in modules:
        own = [part for part in module.modules() if part not in leaving]
        move_in_place([parameter for part in own for parameter in part.parameters(recurse=False)], device)
        if len(own) == len(list(module.modules())):
            module.to(device)  # for the buffers, and for whatever else the module does when it moves
        else:
            for part in own:
                for name, buffer in part.named_buffers(recurse=False):
                    setattr(part, name, buffer.to(device))


def move_in_place(tensors: Iterable[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        if tensor.device == device:
            continue
        moved = tensor.data.to(device)
        if torch._has_compatible_shallow_copy_type(tensor, moved):
            tensor.data = moved
        else:
            torch.utils.swap_tensors(tensor, moved.as_subclass(type(tensor)).requires_grad_(tensor.requires_grad))


def move_state(optimizer: Any) -> None:
    """Bring the optimizer's state to where its parameters are."""
    state = getattr(optimizer, "state", None) or {}
    pairs = [(parameter, value) for parameter in parameters_of(optimizer) for value in _tensors(state.get(parameter))]
    if any(value.device != parameter.device for parameter, value in pairs):
        optimizer.load_state_dict(optimizer.state_dict())


def most_precise(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _tensors(entries: Any) -> list[Tensor]:
    return [value for value in entries.values() if isinstance(value, Tensor)] if isinstance(entries, dict) else []
