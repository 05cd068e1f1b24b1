"""Freezing and unfreezing parameters by name."""

from __future__ import annotations

from fnmatch import fnmatchcase

from torch import Tensor

from hooklib.algorithms.needs import need_model
from hooklib.backend.wrappers import named_parameters
from hooklib.core.errors import suggest
from hooklib.core.events import EpochStarted, ModelReady, TrainingEvent
from hooklib.core.hooks import TrainerHook
from hooklib.core.source import show_call
from hooklib.core.transformers import on


class _Switch(TrainerHook):
    decides = ()

    def __init__(self, name: str, patterns: tuple[str, ...]) -> None:
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"{name} takes patterns of parameter names, as in {name}('body.*'), not {patterns!r}.")
        self.patterns, self.parameters = patterns, {"patterns": patterns}
        self.base_hook_name, self._source = name, show_call(name, *patterns)

    def _matching(self, event: TrainingEvent) -> dict[str, Tensor]:
        named, matching = named_parameters(need_model(self, event), aliases=True), dict[str, Tensor]()
        for pattern in self.patterns:
            found = {n: p for n, p in named.items() if fnmatchcase(n, pattern) or n.startswith(f"{pattern}.")}
            if not found:
                raise ValueError(f"{self!r}: no parameter matches {pattern!r}. {suggest(pattern, named, 'Parameters')}")
            matching |= found
        return matching

    @on(ModelReady)
    def _check_patterns(self, event: ModelReady) -> None:
        self._matching(event)


class _Freeze(_Switch):
    trigger = (ModelReady,)

    def __call__(self, event: TrainingEvent, /) -> None:
        if isinstance(event, ModelReady) and event.epoch:
            return  # the run goes on, and may have unfrozen these since
        for parameter in self._matching(event).values():
            parameter.requires_grad_(False)
            parameter.grad = None


class _Unfreeze(_Switch):
    trigger = (EpochStarted,)

    def __call__(self, event: TrainingEvent, /) -> None:
        catalog = event.access.parameter_catalog
        for name, parameter in self._matching(event).items():
            if event.optimizer is not None and name in catalog and catalog[name].group_id is None:
                raise ValueError(
                    f"{self!r}: no optimizer has {name}, so it would not be trained. Build the optimizer from "
                    "all of model.parameters(): frozen ones cost nothing."
                )
            parameter.requires_grad_(True)


def freeze(*patterns: str) -> TrainerHook:
    """The hook that freezes the parameters whose names match, when the run starts.

    A pattern is a shell-style one, or a module's name. To freeze later, add `| on(EpochStarted) | after(...)`.

    >>> _ = hl.attach([freeze("bias")], model=model)
    >>> model.bias.requires_grad
    False
    """
    return _Freeze("freeze", patterns)


def unfreeze(*patterns: str) -> TrainerHook:
    """The hook that makes the matching parameters trainable, at the start of an epoch.

    >>> unfreeze("body.*") | hl.after(epoch=3) | hl.once()
    unfreeze('body.*') | after(epoch=3) | once()
    """
    return _Unfreeze("unfreeze", patterns)
