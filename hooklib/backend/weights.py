"""Reading, copying and loading a model's weights under their plain names."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hooklib.backend.wrappers import bare_model, is_sharded, local, plain_name, whole


def state(model: Any) -> dict[str, Any]:
    """The model's state dict, as the model would give it if it were neither compiled nor wrapped."""
    return {plain_name(name): value for name, value in bare_model(model).state_dict().items()}


def snapshot(model: Any, replacements: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
    """A copy of the weights and buffers, kept off the accelerator unless it is sharded."""

    def copied(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        return value.detach().clone() if is_sharded(value) else value.detach().to("cpu", copy=True)

    return {name: copied(value) for name, value in {**state(model), **(replacements or {})}.items()}


def misfit(model: Any, weights: Mapping[str, Any]) -> str | None:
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


def load(model: Any, weights: Mapping[str, Any]) -> None:
    own = bare_model(model).state_dict()
    fitted: Any = OrderedDict((name, laid_out_like(value, weights[plain_name(name)])) for name, value in own.items())
    fitted._metadata = getattr(own, "_metadata", None)
    bare_model(model).load_state_dict(fitted)


def laid_out_like(target: Any, value: Any) -> Any:
    """`value`, sharded as `target` is."""
    if is_sharded(target) and isinstance(value, Tensor) and not is_sharded(value) and value.shape == target.shape:
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(value.to(target.device), target.device_mesh, target.placements, src_data_rank=None)
    return value


def are_finite(weights: Mapping[str, Any]) -> bool:
    tensors = [value for value in weights.values() if isinstance(value, Tensor) and value.is_floating_point()]
    return all([bool(whole(tensor.mul(0).sum()).isfinite()) for tensor in tensors])  # noqa: C419 (no rank may stop early)


def assign(targets: list[Tensor], values: list[Tensor]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(local(targets), local(values))


@contextmanager
def preserved(tensors: list[Tensor]) -> Iterator[None]:
    """Put these tensors' values back afterwards."""
    with torch.no_grad():
        saved = [torch.empty_like(tensor) for tensor in tensors]
    assign(saved, tensors)
    try:
        yield
    finally:
        assign(tensors, saved)


@contextmanager
def modes_preserved(model: nn.Module) -> Iterator[None]:
    """Put each module's train or eval mode back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        if model.training != modes[0][1]:
            model.train(modes[0][1])  # a module may do more there than set its flag
        for module, training in modes:
            module.training = training
