"""Whole-model operations on gradients. None of them reads from the device."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from hooklib.backend.wrappers import local, whole


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def present(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def total_norm(tensors: list[Tensor]) -> Tensor:
    """The 2-norm of all the tensors together, as a plain tensor that is the same on every rank."""
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    norm: Tensor = whole(torch.nn.utils.get_total_norm(dense))
    return norm


def multiply(tensors: list[Tensor], factor: Tensor | float) -> None:
    parts = local(tensors)
    if isinstance(factor, Tensor):
        for device in {part.device for part in parts}:
            torch._foreach_mul_([part for part in parts if part.device == device], factor.to(device))
    elif parts:
        torch._foreach_mul_(parts, factor)


def clip(tensors: list[Tensor], max_norm: float, norm: Tensor) -> None:
    """Scale as `clip_grad_norm_` does, to the bit."""
    with torch.no_grad():
        multiply(tensors, torch.clamp(max_norm / (norm + 1e-6), max=1.0))


def clearer(optimizer: Any) -> Callable[[Any], None]:
    """What `zero_grad` does. Most of torch's own method goes on marking a profiler range, so it is passed by."""
    own = type(optimizer).zero_grad is not torch.optim.Optimizer.zero_grad or "zero_grad" in vars(optimizer)
    return operator.methodcaller("zero_grad") if own else _clear


def _clear(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        drop(group["params"])


def drop(parameters: Iterable[Tensor]) -> None:
    """Without a gradient a parameter does not move, whereas with a zero one, momentum and decay go on."""
    for parameter in parameters:
        parameter.grad = None
