"""Freezing and unfreezing parameters by name."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any
from weakref import ref

from torch import Tensor

from hooklib import tensors
from hooklib.core import checks
from hooklib.core.errors import suggest
from hooklib.core.events import EpochStarted, ModelReady, RunResumed, TrainingEvent
from hooklib.core.hooks.hook import TrainerHook
from hooklib.core.text.reprs import show_call
from hooklib.core.transformers.routing import on


class _Switch(TrainerHook):
    decides = ()
    changes_weights = True
    _hook_follows_steps = True

    def __init__(self, name: str, patterns: tuple[str, ...]) -> None:
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"{name} takes patterns of parameter names, as in {name}('body.*'), not {patterns!r}.")
        self.patterns = patterns
        self.parameters = {"patterns": patterns}
        self.base_hook_name = name

    def __repr__(self) -> str:
        return show_call(self.base_hook_name, *self.patterns)

    def _matching(self, event: TrainingEvent) -> dict[str, Tensor]:
        named = tensors.named_parameters(checks.has_a_model(self, event), aliases=True)
        matching = dict[str, Tensor]()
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
    _settled: tuple[ref[Any], ...] = ()  # the histories of the runs in which it has had its turn

    def __call__(self, event: TrainingEvent, /) -> None:
        if isinstance(event, ModelReady):
            if event.epoch and any(history() is event.access.history for history in self._settled):
                return  # the run goes on, and may have unfrozen these since
            self._remember_run(event)
        for parameter in self._matching(event).values():
            parameter.requires_grad_(False)
            parameter.grad = None

    @on(RunResumed)
    def _leave_it_to_the_checkpoint(self, event: RunResumed) -> None:
        self._remember_run(event)

    def _remember_run(self, event: TrainingEvent) -> None:
        if event.access.history is not None:
            alive = [history for history in self._settled if history() is not None]
            self._settled = (*alive, ref(event.access.history))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_settled": ()}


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
    """The hook that freezes the parameters whose names match, when the run starts or it joins the run.

    To freeze later, add `| after(step=...)`, or `| on(EpochStarted) | after(epoch=...)`. After a resume, what was
    frozen at the save is frozen.

    Args:
        patterns: Shell-style patterns of parameter names, or the names of modules.

    >>> _ = hl.attach([freeze("bias")], model=model)
    >>> model.bias.requires_grad
    False
    """
    return _Freeze("freeze", patterns)


def unfreeze(*patterns: str) -> TrainerHook:
    """The hook that makes the matching parameters trainable, at the start of an epoch.

    Under a gate that counts steps, it acts right after that update.

    Args:
        patterns: Shell-style patterns of parameter names, or the names of modules.

    >>> unfreeze("body.*") | hl.after(epoch=3) | hl.once()
    unfreeze('body.*') | after(epoch=3) | once()
    """
    return _Unfreeze("unfreeze", patterns)
