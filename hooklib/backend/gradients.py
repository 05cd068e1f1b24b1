"""Whole-model operations on gradients. None of them reads from the device."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from hooklib.backend.wrappers import local, unsharded


def parameters_of(optimizer: Any) -> list[Tensor]:
    """The parameters of all the groups of `optimizer`."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The gradients of those `parameters` that have one."""
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def total_norm(tensors: list[Tensor]) -> Tensor:
    """The 2-norm of all the `tensors` together, as a plain tensor that is the same on every rank."""
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    norm: Tensor = unsharded(torch.nn.utils.get_total_norm(dense))
    return norm


def norm_of(parameters: Iterable[Tensor]) -> Tensor:
    """The total norm of these parameters' gradients."""
    return total_norm(gradients_of(parameters))


def multiply(tensors: list[Tensor], factor: Tensor | float) -> None:
    """Multiply the `tensors` in place by `factor`, which may be a tensor on any device."""
    parts = local(tensors)
    if isinstance(factor, Tensor):
        for device in {part.device for part in parts}:
            torch._foreach_mul_([part for part in parts if part.device == device], factor.to(device))
    elif parts:
        torch._foreach_mul_(parts, factor)


def clip(parameters: list[Tensor], max_norm: float, norm: Tensor) -> None:
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)


def clearer(optimizer: Any) -> Callable[[Any], None]:
    """What `zero_grad` does. Most of torch's own method goes on marking a profiler range, so it is passed by."""
    own = getattr(type(optimizer), "zero_grad", None) is not torch.optim.Optimizer.zero_grad or "zero_grad" in vars(
        optimizer
    )
    return operator.methodcaller("zero_grad") if own else _clear


def _clear(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def drop_gradients(parameters: Iterable[Tensor]) -> None:
    """Leave the `parameters` without gradients, so that they do not move. With zeros, momentum and decay go on."""
    for parameter in parameters:
        parameter.grad = None
