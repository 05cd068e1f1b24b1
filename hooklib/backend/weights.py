"""Reading, copying and loading a model's weights under their plain names."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hooklib.backend.wrappers import bare_model, is_sharded, local, named_parameters, plain_name, unsharded


def state(model: Any) -> dict[str, Any]:
    """The model's state dict, as the model would give it if it were neither compiled nor wrapped."""
    return {plain_name(name): value for name, value in bare_model(model).state_dict().items()}


def copy_weights(model: Any, replacements: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
    """A copy of the weights and buffers, by name. It is kept off the accelerator, unless it is sharded.

    Args:
        model: The model to copy them from.
        replacements: By name, tensors to copy in place of the model's own.
    """

    def copied(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        return value.detach().clone() if is_sharded(value) else value.detach().to("cpu", copy=True)

    return {name: copied(value) for name, value in {**state(model), **(replacements or {})}.items()}


def mismatch(model: Any, weights: Mapping[str, Any]) -> str | None:
    """Why these weights cannot be this model's, if they cannot."""
    own = state(model)
    if missing := [name for name in own if name not in weights]:
        return f"it lacks {', '.join(missing[:3])}"
    if surplus := [name for name in weights if name not in own]:
        return f"the model has no {', '.join(surplus[:3])}"
    for name, value in own.items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.shape != weights[name].shape:
            return f"its {name} has the shape {tuple(weights[name].shape)}, not {tuple(value.shape)}"
    return None


def set_weights(model: Any, weights: Mapping[str, Any]) -> None:
    """Load into `model` the `weights` that `copy_weights` or `load_weights` gave.

    If the model has changed so that they no longer fit, it raises `ValueError`, and loads none.
    """
    own = bare_model(model).state_dict()
    if missing := [name for name in map(plain_name, own) if name not in weights]:
        raise ValueError(f"The model has gained {', '.join(missing[:3])} since these weights were copied.")
    for name, parameter in named_parameters(model).items():
        if name in weights and not nn.parameter.is_lazy(parameter) and parameter.shape != weights[name].shape:
            shapes = f"from {tuple(weights[name].shape)} to {tuple(parameter.shape)}"
            raise ValueError(f"The shape of {name} has gone {shapes} since these weights were copied.")
    fitted: Any = OrderedDict((name, sharded_like(value, weights[plain_name(name)])) for name, value in own.items())
    fitted._metadata = getattr(own, "_metadata", None)
    bare_model(model).load_state_dict(fitted)


def sharded_like(target: Any, value: Any) -> Any:
    """`value`, sharded as `target` is."""
    if is_sharded(target) and isinstance(value, Tensor) and not is_sharded(value) and value.shape == target.shape:
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(value.to(target.device), target.device_mesh, target.placements, src_data_rank=None)
    return value


def are_finite(weights: Mapping[str, Any]) -> bool:
    tensors = [value for value in weights.values() if isinstance(value, Tensor) and value.is_floating_point()]
    finite = [bool(unsharded(tensor.mul(0).sum()).isfinite()) for tensor in tensors]  # no rank may stop early
    return all(finite)


def assign(targets: list[Tensor], values: list[Tensor]) -> None:
    """Copy each of the `values` into its tensor among the `targets`."""
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(local(targets), local(values))


@contextmanager
def preserved_values(tensors: list[Tensor]) -> Iterator[None]:
    """A context after which the `tensors` have the values that they had before it."""
    with torch.no_grad():
        saved = [torch.empty_like(tensor) for tensor in tensors]
    assign(saved, tensors)
    try:
        yield
    finally:
        assign(tensors, saved)


@contextmanager
def preserved_modes(model: nn.Module) -> Iterator[None]:
    """A context after which each module of `model` is in the train or eval mode that it was in before."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        if model.training != modes[0][1]:
            model.train(modes[0][1])  # a module may do more there than set its flag
        for module, training in modes:
            module.training = training
