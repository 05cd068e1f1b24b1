"""Several hooks as one, and whatever else is accepted in place of a hook."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import toolz

from hooklib.core import arity, html
from hooklib.core.directives import TrainingDirective
from hooklib.core.events import ModelReady, RunCompleted
from hooklib.core.hooks import (
    Constant,
    Hook,
    StaticHook,
    TrainerHook,
    bound_handlers,
    call_handlers,
    handlers_of,
    holders,
)
from hooklib.core.layers import Stage, gate_states, with_gates
from hooklib.core.pipes import Pipe
from hooklib.core.routing import Routing
from hooklib.core.source import is_ours, show, show_call
from hooklib.core.state import Holders, Holdings, held_by, numbered

HookLike: TypeAlias = object  # a hook, a callable, a directive, or an object with `@on` methods
__tracebackhide__ = True


class _Owner(TrainerHook):
    """Stands for an object that has only handlers: it gives the object's state, set-up and clean-up."""

    def __init__(self, owner: Any, names: list[str]) -> None:
        self.owner, self.names = owner, names
        self.base_hook_name = self._source = getattr(owner, "base_hook_name", type(owner).__name__)

    def __call__(self, event: Any, /) -> None:
        """It is never routed."""

    @property
    def _routing(self) -> Routing:
        return Routing(passive=True)

    def _holders(self) -> Holders:
        return holders(self.owner) if isinstance(self.owner, TrainerHook) else held_by(self.owner)

    def _companions(self) -> list[TrainerHook]:
        return list(map(bound_handlers(self.owner, self.base_hook_name).__getitem__, self.names))


class Group(TrainerHook):
    """Several hooks as one. `recipe` is a function with the arguments that build the group again."""

    def __init__(self, members: Iterable[TrainerHook], name: str, source: str, recipe: tuple[Any, ...]) -> None:
        self._members, self._recipe = list(members), recipe
        self.base_hook_name, self._source = name, source
        self.parameters = toolz.merge(member.parameters for member in self._members)

    def __call__(self, event: Any = None, /) -> Any:
        from hooklib.core.dispatch import execute_once

        return execute_once([self], event)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_group, (self._recipe, gate_states(self))

    def _repr_html_(self) -> str:
        return html.stack(repr(self), [m._repr_html_() for m in self._members if not m._routing.passive])

    def _through(self, stage: Stage) -> Group:
        members = [m if stage.is_gate and m._routing.passive else stage(m) for m in self._members]
        names = {member.base_hook_name for member in members}
        renamed = len(names) == 1 and names != {member.base_hook_name for member in self._members}
        name = names.pop() if renamed else self.base_hook_name
        return Group(members, name, f"{self!r} | {stage!r}", (stage, self))

    def _layers(self) -> Iterator[TrainerHook]:
        return itertools.chain.from_iterable(member._layers() for member in self._members)

    def _holders(self) -> Holders:
        return keyed_state(self._members)

    def _parts(self) -> list[TrainerHook]:
        return [part for member in self._members for part in member._parts()]

    def _anew(self) -> TrainerHook:
        build, *arguments = self._recipe
        rebuilt: TrainerHook = build(*(a._anew() if isinstance(a, TrainerHook) else a for a in arguments))
        return rebuilt


def chain(*hooks: HookLike) -> TrainerHook:
    """One hook made of several. It nests, and a pipe applies to each member.

    >>> chain(print, hl.stop("enough")) | hl.after(epoch=3)
    chain(print, stop('enough')) | after(epoch=3)
    """
    built = as_hooks(hooks)
    members = toolz.concat(hook._members if isinstance(hook, Group) else [hook] for hook in built)
    return Group(members, "chain", show_call("chain", *built), (chain, *built))


def _handlers_group(owner: Any) -> Group:
    """An object whose methods carry `@on`. Gates reach `__call__`, or else all but set-up and clean-up."""
    handlers = bound_handlers(owner, name := getattr(owner, "base_hook_name", type(owner).__name__))
    ungated = [
        key
        for key, handler in handlers.items()
        if key != "__call__" and ("__call__" in handlers or {*handler.trigger} <= {ModelReady, RunCompleted})
    ]
    members = [_Owner(owner, ungated), *(handler for key, handler in handlers.items() if key not in ungated)]
    is_hook = isinstance(owner, TrainerHook)
    group = Group(members, name, repr(owner) if is_hook else f"{name}()", (_handlers_group, owner))
    group.parameters |= owner.parameters if is_hook else {}
    return group


def as_hook(value: HookLike) -> TrainerHook:
    """Whatever is accepted in place of a hook, as a hook."""
    if type(value) is Hook and handlers_of(type(value.wrapped)) and _has_only_handlers(value.wrapped):
        value = value.wrapped
    if handlers_of(type(value)) and _has_only_handlers(value):
        return _handlers_group(value)
    if isinstance(value, TrainerHook):
        return value
    if isinstance(value, TrainingDirective):
        return Constant(value)
    if isinstance(value, Pipe):
        raise TypeError(f"{value!r} is a transformer, not a hook. Pipe a hook into it: my_hook | {value!r}.")
    if isinstance(value, type) or is_ours(value):
        raise TypeError(f"{show(value)} builds a hook but is not one. Call it: {show(value)}(...).")
    if not callable(value):
        raise TypeError(f"A hook is a function of one event, or a directive, not {show(value)}.")
    static = not arity.accepts(value, 2) if arity.is_method(value) else not arity.wants_event(value)
    return StaticHook(value) if static else Hook(value)


def as_hooks(values: Any) -> list[TrainerHook]:
    """One hook, or lists and registries of them, as a flat list."""
    if callable(values) or isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        return [as_hook(values)]
    return [hook for value in values for hook in as_hooks(value)]


def keyed_state(parts: Iterable[TrainerHook]) -> Holders:
    """The state of each part that has any, by name and metric."""

    def key(part: TrainerHook) -> str:
        metric = part._routing.metric
        return f"{part.base_hook_name}({metric})" if metric else part.base_hook_name

    every = [(key(part), Holdings(holders(part), key(part))) for part in parts]
    saved = numbered((name, state) for name, state in every if state.saved())
    return saved | {f"#{i}": state for i, (_, state) in enumerate(every) if state.holders and not state.saved()}


def _has_only_handlers(value: Any) -> bool:
    call = next((vars(base)["__call__"] for base in type(value).__mro__ if "__call__" in vars(base)), None)
    return call is None or call is call_handlers or (isinstance(call, TrainerHook) and bool(call.trigger))


def _rebuild_group(recipe: tuple[Any, ...], states: list[dict[str, Any]]) -> TrainerHook:
    return with_gates(recipe[0](*recipe[1:]), states)
