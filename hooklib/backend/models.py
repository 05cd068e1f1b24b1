"""A model's parts by name: its parameters and their groups, its modules' outputs, and their modes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from attrs import frozen

from hooklib.backend.wrappers import is_a, is_module, named_modules, named_parameters
from hooklib.core.errors import suggest


@frozen(eq=False)
class CatalogEntry:
    """A parameter, and the id of its group, which is None if no optimizer has it."""

    name: str
    parameter: Any
    group_id: str | None


class ParameterCatalog(Mapping[str, CatalogEntry]):
    """Built when it is first read, and again when a group has been added."""

    def __init__(self, model: Any, groups: Callable[[], list[tuple[str, dict[str, Any]]]]) -> None:
        self._model = model
        self._groups = groups
        self._built_for: list[tuple[str, int]] | None = None
        self._entries: dict[str, CatalogEntry] = {}

    def _current(self) -> dict[str, CatalogEntry]:
        groups = self._groups()
        shape = [(key, len(group["params"])) for key, group in groups]
        if shape != self._built_for and is_module(self._model):
            owner = {parameter: key for key, group in groups for parameter in group["params"]}
            named = named_parameters(self._model).items()
            self._entries = {name: CatalogEntry(name, p, owner.get(p)) for name, p in named}
            self._built_for = shape
        return self._entries

    def __getitem__(self, name: str) -> CatalogEntry:
        entries = self._current()
        if name not in entries:
            raise KeyError(f"The model has no parameter {name!r}. {suggest(name, entries)}")
        return entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())


class Captures:
    """Keeps the outputs of named modules during a forward pass."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._handles: list[Any] = []
        self._outputs: dict[str, Any] = {}

    def find(self, names: Collection[str]) -> dict[str, Any]:
        if not names:
            return {}
        if not is_module(self._model):
            raise ValueError("capture needs a torch model: attach(..., model=model).")
        modules = named_modules(self._model)
        for name in names:
            if name not in modules:
                raise ValueError(f"capture: the model has no module {name!r}. {suggest(name, filter(None, modules))}")
        return {name: modules[name] for name in names}

    def watch(self, names: Collection[str]) -> None:
        """Capture these modules from now on, and no others."""
        modules = self.find(names)
        for handle in self._handles:
            handle.remove()
        self._outputs.clear()
        self._handles = [
            module.register_forward_hook(functools.partial(_keep, self._outputs, name))
            for name, module in modules.items()
        ]

    def take(self) -> dict[str, Any]:
        outputs = dict(self._outputs)
        self._outputs.clear()
        return outputs


def _keep(outputs: dict[str, Any], name: str, module: Any, inputs: Any, output: Any) -> None:
    outputs[name] = output


def wake_pretrained_parts(model: Any) -> None:
    """`from_pretrained` leaves a model in eval mode, and a wrapper such as PEFT's does not show that."""
    for part in model.modules():
        if not part.training and is_a(part, "PreTrainedModel") and _has_trainable_parameters(part):
            norms = [module for module in part.modules() if is_a(module, "_BatchNorm") and not module.training]
            part.train()
            for norm in norms:
                norm.train(_has_trainable_parameters(norm))


def _has_trainable_parameters(module: Any) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def is_causal(model: Any) -> bool:
    """Such a model of Transformers predicts each label from the tokens before it, and so never the first."""
    modules = model.modules() if is_module(model) else ()
    outermost = next((module for module in modules if is_a(module, "PreTrainedModel")), None)
    if outermost is None or not is_a(outermost, "GenerationMixin"):
        return False
    return not getattr(outermost.config, "is_encoder_decoder", False)


def modes_of(model: Any) -> dict[str, list[str]] | None:
    """Which parameters are frozen and which modules are in eval mode. A state dict holds neither."""
    if not is_module(model):
        return None
    return {
        "frozen": [name for name, parameter in named_parameters(model).items() if not parameter.requires_grad],
        "eval": [name for name, module in named_modules(model).items() if not module.training],
    }


def set_modes(model: Any, saved: Mapping[str, list[str]] | None, *, with_eval: bool) -> None:
    if saved is None or not is_module(model):
        return
    frozen_names = set(saved["frozen"])
    resting = set(saved["eval"])
    for name, parameter in named_parameters(model).items():
        parameter.requires_grad_(name not in frozen_names)
    if with_eval and "" not in resting:
        for name, module in named_modules(model).items():
            module.training = name not in resting


def depends_on_its_mode(model: Any) -> bool:
    """Whether the code of any of its layers reads `self.training`."""
    classes = {base for module in model.modules() for base in type(module).__mro__ if base.__name__ != "Module"}
    functions = [
        inspect.unwrap(value) for base in classes for value in vars(base).values() if inspect.isfunction(value)
    ]
    return any("training" in function.__code__.co_names for function in functions if inspect.isfunction(function))
