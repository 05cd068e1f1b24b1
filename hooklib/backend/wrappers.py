"""Seeing through what compilers, DDP and Accelerate put around a model or an optimizer."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_OPTIMIZER_WRAPPERS = ("AcceleratedOptimizer", "_FabricOptimizer", "LightningOptimizer")
_MODEL_WRAPPERS = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module", "DataParallel": "module"}


def is_module(value: Any) -> bool:
    """Whether this is a torch model, found out without importing torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def is_a(value: Any, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in type(value).__mro__)


def shells(model: Any) -> Iterator[Any]:
    """The model and all that it wraps, from the outside in."""
    yield model
    for name, attribute in _MODEL_WRAPPERS.items():
        if is_a(model, name):
            yield from shells(getattr(model, attribute))


def ddp_of(model: Any) -> Any:
    """The `DistributedDataParallel` around the model, or None."""
    return next((shell for shell in shells(model) if is_a(shell, "DistributedDataParallel")), None)


def device_of(model: Any, optimizer: Any = None) -> Any:
    """Where the first parameter of the model is, or else of the optimizer, if there is one."""
    groups = getattr(optimizer, "param_groups", ())
    parameters = (
        model.parameters()
        if is_module(model)
        else (parameter for group in groups for parameter in group.get("params", ()))
    )
    return getattr(next(parameters, None), "device", None)


def wait_for(device: Any) -> None:
    """Return once `device` has done all that it was given. An accelerator runs behind the host."""
    if (kind := getattr(device, "type", "cpu")) != "cpu" and (backend := getattr(sys.modules["torch"], kind, None)):
        backend.synchronize(*([] if kind == "mps" else [device]))


def bare_model(model: Any) -> Any:
    """`model` without what `torch.compile` and DDP have put around it."""
    return list(shells(model))[-1]


def plain_name(name: str) -> str:
    """A parameter's or module's name as it would be if no part of the model were compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def named_parameters(model: Any, *, aliases: bool = False) -> dict[str, Any]:
    """The parameters of `model`, named as if it were bare. With `aliases`, a shared one is under each of its names."""
    return {plain_name(name): p for name, p in bare_model(model).named_parameters(remove_duplicate=not aliases)}


def named_buffers(model: Any, *, aliases: bool = False) -> dict[str, Any]:
    return {plain_name(name): b for name, b in bare_model(model).named_buffers(remove_duplicate=not aliases)}


def named_modules(model: Any) -> dict[str, Any]:
    """The modules of `model`, named as if it were bare."""
    return {plain_name(name): module for name, module in bare_model(model).named_modules()}


def folding_modules(model: Any) -> list[Any]:
    """Those that do more in `train` than set flags, and have a parameter to fold into another, as loralib's do."""
    plain = sys.modules["torch"].nn.Module.train
    return [module for module in model.modules() if type(module).train is not plain and len(module._parameters) > 1]


def each_optimizer(optimizer: Any) -> list[Any]:
    """One optimizer, a list of them or None, as a list."""
    if isinstance(optimizer, list | tuple):
        return list(optimizer)
    return [] if optimizer is None else [optimizer]


def optimized(optimizer: Any) -> list[Any]:
    """The parameters in all groups of `optimizer`, which may be a list."""
    groups = [group for member in each_optimizer(optimizer) for group in getattr(member, "param_groups", ())]
    return [parameter for group in groups for parameter in group.get("params", ())]


def bare_optimizer(optimizer: Any) -> Any:
    is_wrapped = any(is_a(optimizer, name) for name in _OPTIMIZER_WRAPPERS)
    return bare_optimizer(optimizer.optimizer) if is_wrapped else optimizer


def has_rates(optimizer: Any) -> bool:
    """Not so if it chooses its own, as `Adafactor(lr=None)` does, or if its `param_groups` are only a copy."""
    groups = optimizer.param_groups
    are_its_own = bool(groups) and groups[0] is optimizer.param_groups[0]
    return are_its_own and all(isinstance(lr := group.get("lr"), Real) or hasattr(lr, "item") for group in groups)


def has_step_hooks(optimizer: Any) -> bool:
    """A subclass of torch's optimizer that never calls its `__init__` has the method, but nowhere to keep a hook."""
    if getattr(optimizer, "announces_updates", False):  # a stand-in, for which an adapter does
        return True
    is_half_built = is_a(optimizer, "Optimizer") and not hasattr(optimizer, "_optimizer_step_pre_hooks")
    return hasattr(optimizer, "register_step_pre_hook") and not is_half_built


def with_closure(args: tuple[Any, ...], kwargs: dict[str, Any], wrap: Callable[[Any], Any]) -> Arguments | None:
    """The arguments of `step`, as its pre-hooks get them, with their closure wrapped. None if they have none."""
    if len(args) > 1 and callable(args[1]):
        return (args[0], wrap(args[1]), *args[2:]), kwargs
    return (args, kwargs | {"closure": wrap(kwargs["closure"])}) if kwargs.get("closure") else None


def bare_scheduler(scheduler: Any) -> Any:
    return scheduler.scheduler if is_a(scheduler, "AcceleratedScheduler") else scheduler


def is_sharded(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"


def local(tensors: list[Any]) -> list[Any]:
    """This rank's part of each tensor, sharing its memory."""
    return [tensor.to_local() if is_sharded(tensor) else tensor for tensor in tensors]


def has_fsdp1(model: Any) -> bool:
    return is_module(model) and any(is_a(module, "FullyShardedDataParallel") for module in model.modules())


def outside_parameters(model: Any, optimizer: Any) -> dict[int, Any]:
    """What `optimizer` trains that is not in `model`, such as a learned weight of the loss, by its place there."""
    inside = set(model.parameters()) if is_module(model) else set()
    return {index: parameter for index, parameter in enumerate(optimized(optimizer)) if parameter not in inside}


def sharded_modules(model: Any) -> list[Any]:
    """The modules of `model` that `fully_shard` manages."""
    return [module for module in model.modules() if hasattr(module, "set_requires_gradient_sync")]


def reshard(model: Any) -> None:
    """Shard again what a forward pass without a backward pass has left gathered in `model`."""
    for module in sharded_modules(model):
        module.reshard()


def uses_cuda_graphs(*callables: Any) -> bool:
    """Whether any of these functions or modules, or a part of one, is compiled to CUDA graphs."""
    modules = [module for function in callables if is_module(function) for module in function.modules()]
    inside: list[Any] = [vars(module).get(name) for module in modules for name in ("forward", "_compiled_call_impl")]
    configs = [
        function.get_compiler_config() for function in [*callables, *inside] if hasattr(function, "get_compiler_config")
    ]
    return any(config is None or config.get("triton.cudagraphs") for config in configs)  # None: another backend
