"""Whole-model operations on gradients. None of them reads from the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import toolz
import torch
from torch import Tensor

from hooklib.backend.wrappers import is_sharded, local, optimized

_ZERO_GRAD = torch.optim.Optimizer.zero_grad


def foreach_groups(*columns: Iterable[Tensor]) -> list[tuple[list[Tensor], ...]]:
    """The `columns`, split so that in each part a column has one device and one dtype, as a foreach call needs.

    >>> mixed = [torch.ones(1), torch.ones(1).half(), torch.ones(2)]
    >>> [len(part) for (part,) in foreach_groups(mixed)]
    [2, 1]
    """
    groups: dict[Any, list[tuple[Tensor, ...]]] = defaultdict(list)
    for row in zip(*columns, strict=True):
        groups[tuple([(type(tensor), tensor.device, tensor.dtype) for tensor in row])].append(row)
    return [tuple(map(list, zip(*rows, strict=True))) for rows in groups.values()]


def parameters_of(optimizer: Any) -> list[Tensor]:
    """The parameters of all the groups of `optimizer`, which may be a list, such as `event.optimizers`."""
    return optimized(optimizer)


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The gradients of those `parameters` that have one."""
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def total_norm(tensors: list[Tensor]) -> Tensor:
    """The 2-norm of all the `tensors` together, as a plain tensor that is the same on every rank."""
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    if not any(map(is_sharded, dense)):
        return torch.nn.utils.get_total_norm(dense)
    layouts = toolz.groupby(
        lambda tensor: (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None, dense
    )
    norms = [_norm_of_shards(group) if layout else total_norm(group) for layout, group in layouts.items()]
    return torch.nn.utils.get_total_norm(norms)


def _norm_of_shards(shards: list[Any]) -> Tensor:
    """Shards that are offloaded to the CPU meet on the mesh's device, since NCCL takes no CPU tensor."""
    mesh = shards[0].device_mesh
    square = torch.nn.utils.get_total_norm(local(shards)).to(mesh.device_type)
    square = square.to(torch.promote_types(square.dtype, torch.float32)).square()
    for dimension, placement in enumerate(shards[0].placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(square, group=mesh.get_group(dimension))
    return square.sqrt()


def norm_of(parameters: Iterable[Tensor]) -> Tensor:
    """The total norm of these parameters' gradients."""
    return total_norm(gradients_of(parameters))


def multiply(tensors: list[Tensor], factor: Tensor | float) -> None:
    """Multiply the `tensors` in place by `factor`, which may be a tensor on any device."""
    for (parts,) in foreach_groups(local(tensors)):
        torch._foreach_mul_(parts, factor.to(parts[0].device) if isinstance(factor, Tensor) else factor)


def clip(parameters: list[Tensor], max_norm: float, norm: Tensor) -> None:
    for alike in toolz.groupby(is_sharded, parameters).values():
        torch.nn.utils.clip_grads_with_norm_(alike, max_norm, norm)


def clearer(optimizers: list[Any]) -> Callable[[], None]:
    """What `zero_grad` does. Most of torch's own method goes on marking a profiler range, so it is passed by."""
    with_their_own = [
        optimizer for optimizer in optimizers if getattr(optimizer.zero_grad, "__func__", None) is not _ZERO_GRAD
    ]
    plain = [optimizer for optimizer in optimizers if optimizer not in with_their_own]

    def clear() -> None:
        for optimizer in with_their_own:
            optimizer.zero_grad()
        for optimizer in plain:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

    return clear


def drop_gradients(parameters: Iterable[Tensor]) -> None:
    """Leave the `parameters` without gradients, so that they do not move. With zeros, momentum and decay go on."""
    for parameter in parameters:
        parameter.grad = None


class GradientBuffers:
    """For CUDA graphs, where each pass overwrites the results of the one before.

    Autograd makes a graph's own output the first `.grad`. To be added to, it must be in memory that stays.
    """

    def __init__(self) -> None:
        self._buffers: dict[Tensor, Tensor] = {}

    def take_over(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            grad = parameter.grad
            if grad is not None and grad is not self._buffers.get(parameter) and not is_sharded(grad):
                parameter.grad = self._buffers[parameter] = grad.clone()
