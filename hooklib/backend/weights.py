"""Reading, copying and loading a model's weights under their plain names."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hooklib.backend.gradients import foreach_groups
from hooklib.backend.wrappers import (
    bare_model,
    folding_modules,
    is_sharded,
    local,
    named_buffers,
    named_parameters,
    plain_name,
    reshard,
    sharded_modules,
)


def state(model: Any) -> dict[str, Any]:
    """The model's state dict, as the model would give it if it were neither compiled nor wrapped.

    What a lazy layer has yet to fill is left out.
    """
    entries = bare_model(model).state_dict().items()
    return {plain_name(name): value for name, value in entries if not nn.parameter.is_lazy(value)}


def keys_by_name(model: Any) -> dict[str, list[str]]:
    """Where each parameter and buffer is in the state dict. Wrappers change the keys, so it goes by the tensor."""
    bare = bare_model(model)
    raw = bare.state_dict(keep_vars=True) if sharded_modules(model) else bare.state_dict()
    entries = {plain_name(key): value for key, value in raw.items()}
    parameters = named_parameters(model, aliases=True)
    named = parameters | named_buffers(model, aliases=True)
    unnamed: dict[object, list[str]] = {}
    for key in sorted(entries.keys() - named.keys()):
        unnamed.setdefault(identity_of(entries[key]), []).append(key)
    found = {name: [name] if name in entries else unnamed.get(identity_of(value)) for name, value in named.items()}
    return {name: keys or [name] for name, keys in found.items() if keys or name in parameters}


def copy_weights(
    model: Any, replacements: Mapping[str, Tensor] | None = None, *, leaving: Collection[str] = ()
) -> dict[str, Any]:
    """A copy of the weights and buffers, by name. It is kept off the accelerator, unless it is sharded.

    Args:
        model: The model to copy them from. Tied weights are copied once.
        replacements: By name, tensors to copy in place of the model's own.
        leaving: The names to leave out, such as `event.access.frozen.names()`.
    """
    replacements = replacements or {}
    wanted = {name: value for name, value in state(model).items() if name not in leaving} | dict(replacements)
    originals = {identity_of(value): value for value in wanted.values()}
    copies = {key: copy_of(value) for key, value in originals.items()}
    return {name: copies[identity_of(value)] for name, value in wanted.items()}


def trained_bytes(model: Any) -> int:
    filled = [parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]
    return sum(parameter.numel() * parameter.element_size() for parameter in filled if parameter.requires_grad)


def copy_of(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    return value.detach().clone() if is_sharded(value) else value.detach().to("cpu", copy=True)


def identity_of(value: Any) -> object:
    """Equal for two tensors that are the same view of the same memory, as those of a tied weight are."""
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested
    if not is_plain or value.device.type not in ("cpu", "cuda", "mps") or not value.numel():
        return id(value)
    return value.data_ptr(), value.shape, value.stride(), value.dtype, value.device, value.is_conj()


def mismatch(model: Any, weights: Mapping[str, Any]) -> str | None:
    """Why these weights cannot be this model's, if they cannot."""
    problem = _difference(model, weights)
    if problem is None or not any(map(_loads_in_its_own_way, model.modules())):
        return problem
    try:
        load(copy.deepcopy(bare_model(model)), weights)
    except Exception:
        return problem
    return None


def _loads_in_its_own_way(module: nn.Module) -> bool:
    """As the observers of quantization do, whose buffers take the shape that they are given."""
    plain = (nn.Module._load_from_state_dict, nn.modules.batchnorm._NormBase._load_from_state_dict)
    has_hooks = bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)
    return has_hooks or type(module)._load_from_state_dict not in plain


def _difference(model: Any, weights: Mapping[str, Any]) -> str | None:
    present = {plain_name(name): value for name, value in bare_model(model).state_dict().items()}
    if missing := [name for name, value in present.items() if name not in weights and not nn.parameter.is_lazy(value)]:
        return f"it lacks {', '.join(missing[:3])}"
    if surplus := [name for name in weights if name not in present]:
        return f"the model has no {', '.join(surplus[:3])}"
    for name, value in present.items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.shape != weights[name].shape:
            return f"its {name} has the shape {tuple(weights[name].shape)}, not {tuple(value.shape)}"
    return None


def set_weights(model: Any, weights: Mapping[str, Any], *, leaving: Collection[str] = ()) -> None:
    """Load into `model` the `weights` that `copy_weights` or `load_weights` gave.

    They may lack the names in `leaving`. If the model has changed so that they no longer fit, it raises
    `ValueError`, and loads none.
    """
    present = bare_model(model).state_dict()
    if missing := [name for name in state(model) if name not in weights and name not in leaving]:
        raise ValueError(f"The model has gained {', '.join(missing[:3])} since these weights were copied.")
    for name, parameter in named_parameters(model).items():
        if name in weights and not nn.parameter.is_lazy(parameter) and parameter.shape != weights[name].shape:
            shapes = f"from {tuple(weights[name].shape)} to {tuple(parameter.shape)}"
            raise ValueError(f"The shape of {name} has gone {shapes} since these weights were copied.")
    load(model, {name: weights[name] for name in map(plain_name, present) if name in weights}, strict=not leaving)


def load(model: Any, weights: Mapping[str, Any], strict: bool = True) -> None:
    """torch's own loading, of weights under their plain names."""
    present = bare_model(model).state_dict()
    names = {plain_name(name): name for name in present}
    fitted: Any = OrderedDict((names.get(name, name), value) for name, value in weights.items())
    fitted.update({name: sharded_like(present[name], value) for name, value in fitted.items() if name in present})
    fitted.update(
        {name: value for name, value in present.items() if nn.parameter.is_lazy(value) and name not in fitted}
    )
    fitted._metadata = getattr(present, "_metadata", None)
    bare_model(model).load_state_dict(fitted, **({} if strict else {"strict": False}))


def sharded_like(target: Any, value: Any) -> Any:
    """`value`, sharded as `target` is."""
    if is_sharded(target) and isinstance(value, Tensor) and not is_sharded(value) and value.shape == target.shape:
        from torch.distributed.tensor import DTensor, Replicate

        mesh = target.device_mesh
        whole = DTensor.from_local(value.to(mesh.device_type), mesh, [Replicate()] * mesh.ndim, run_check=False)
        return whole.redistribute(mesh, target.placements).to(target.device)  # each rank keeps its part, unsent
    return value


def assign(targets: list[Tensor], values: list[Tensor]) -> None:
    """Copy each of the `values` into its tensor among the `targets`."""
    with torch.no_grad():
        for alike_targets, alike_values in foreach_groups(local(targets), local(values)):
            torch._foreach_copy_(alike_targets, alike_values)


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
def swapped_in(model: nn.Module, targets: list[Tensor], values: list[Tensor]) -> Iterator[list[Tensor]]:
    """A context in which these tensors of `model` have these `values`. It gives the values that they had."""
    with preserved_folds(model):
        with unfolded(model), torch.no_grad():
            hidden = [torch.empty_like(tensor) for tensor in targets]
            assign(hidden, targets)
            assign(targets, values)
        try:
            yield hidden
        finally:
            reshard(model)
            assign(targets, hidden)


@contextmanager
def unfolded(model: nn.Module) -> Iterator[None]:
    """A context in which no adapter is folded into its base, as loralib's are in eval mode."""
    folded = [module for module in folding_modules(model) if not module.training]
    with ExitStack() as stack:
        for module in folded:
            stack.enter_context(preserved_modes(module))
            module.train()
        yield


@contextmanager
def preserved_folds(model: nn.Module) -> Iterator[None]:
    """Unfolding is not exact. After this context such adapters are as they were, in the mode that they then have."""
    before = [(one, one.training, list(map(copy_of, one.parameters(recurse=False)))) for one in folding_modules(model)]
    try:
        yield
    finally:
        for module, was_training, values in before:
            with preserved_modes(module):
                module.train(was_training)
                for parameter, value in zip(module.parameters(recurse=False), values, strict=True):
                    parameter.data.copy_(value)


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
