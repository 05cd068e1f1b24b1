"""From hooks to the handlers that a table routes: what a hook declares, wraps and keeps as state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, TypeGuard

import toolz
from attrs import evolve

from hooklib.core import checks
from hooklib.core.directives import ACTIONS
from hooklib.core.dispatch.calling import call_as_one
from hooklib.core.dispatch.handler import Handler, Role, Routing, Trigger
from hooklib.core.events import TrainingEvent
from hooklib.core.hooks import signatures, state
from hooklib.core.hooks.pipe import Head, ungated
from hooklib.core.hooks.state import StateTree

__tracebackhide__ = True


class AnyHook(Head):
    """What is read off a hook here. `TrainerHook` builds on it, and explains the public attributes."""

    trigger: Trigger
    decides: tuple[str, ...] | None
    counts_epochs: bool
    rolls_back: bool
    base_hook_name: str
    parameters: dict[str, Any]
    _hook_is_several = False
    _hook_follows_steps = False
    _hook_role: Role | None = None
    _hook_metric: str | None = None
    _hook_measures: tuple[str, ...] = ()
    _hook_companions: tuple[AnyHook, ...] = ()  # which run beside it, as its `@on` methods do
    _hook_priorities: ClassVar[tuple[tuple[type[TrainingEvent], float], ...]] = ()

    def __call__(self, event: Any, /) -> Any:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """The state of the wrapped object and of every gate."""
        return StateTree(state_inside(self)).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a `state` that `state_dict` gave."""
        StateTree(state_inside(self), self.base_hook_name).load_state_dict(state)

    def reset(self) -> None:
        """Forget all that has happened. A new run calls this."""
        StateTree(state_inside(self)).reset()

    def _hook_contents(self) -> list[Any]:
        """The hooks and objects inside it, from the outside in."""
        return []


class Wrapper(AnyHook):
    """A hook around a callable: the base of `Hook`."""

    wrapped: Any
    _is_a_method = False  # although its function does not call the first parameter `self`

    def __call__(self, event: Any = None, /) -> Any:
        return self.wrapped(event)

    def _hook_contents(self) -> list[Any]:
        return contents(self.wrapped)

    def _hook_bound(self, instance: Any, name: str | None) -> AnyHook:
        """This decorated method's pipe, around the method of `instance`."""
        raise NotImplementedError


class Composed(AnyHook):
    """A hook that has its handlers ready: a pipe, a chain, or an object's marked methods."""

    _handlers: list[Handler]
    _hook_is_several = True


def contents(value: Any) -> list[Any]:
    """A hook, and all the hooks and objects that it wraps, from the outside in."""
    return [value, *value._hook_contents()] if isinstance(value, AnyHook) else [value]


def handlers(hook: AnyHook) -> list[Handler]:
    """What a table routes in this hook's place. Unless it is several, its own call is first, then its `@on` methods."""
    if isinstance(hook, Composed):
        return hook._handlers
    name = hook.base_hook_name
    main = Handler(
        name=name,
        call=hook,
        routing=_routing_of(hook),
        source=(repr(hook),),
        parameters=hook.parameters,
        state=hook_state(hook),
    )
    if not isinstance(hook, Wrapper):
        companions = ungated(toolz.mapcat(handlers, hook._hook_companions))
        return [main, *marked_handlers(hook, name), *(evolve(companion, name=name) for companion in companions)]
    only_wraps = type(hook).__call__ is Wrapper.__call__  # so it is passed by, and costs nothing
    if not _is_single(hook.wrapped):
        main = evolve(main, call=hook.wrapped) if only_wraps else main
        return [main, *marked_handlers(hook.wrapped, name), *marked_handlers(hook, name)]
    inner, *methods = handlers(hook.wrapped)
    main = evolve(main, routing=inner.routing.implying(*main.routing.trigger), call=inner.call if only_wraps else hook)
    main = main.rerouted(changes_weights=changes_weights(hook))
    if _keeps_its_own_state(hook):
        main = evolve(main, gates=inner.gates, gates_in_state=len(inner.gates))
    else:
        main = evolve(main, gates=inner.gates, gates_in_state=inner.gates_in_state, state=inner.state)
    return [main, *methods, *marked_handlers(hook, name)]


def _routing_of(hook: AnyHook) -> Routing:
    routing = Routing(
        trigger=as_tuple(hook.trigger),
        role=hook._hook_role,
        metric=hook._hook_metric,
        priorities=hook._hook_priorities,
        decides=hook.decides,
        changes_weights=changes_weights(hook),
        counts_epochs=hook.counts_epochs is True,
        rolls_back=hook.rolls_back is True,
        follows_steps=hook._hook_follows_steps,
        measures=hook._hook_measures,
    )
    if not isinstance(hook, Wrapper) or _is_single(hook.wrapped):
        return routing
    if isinstance(hook.wrapped, AnyHook):  # several hooks, which route each event among themselves
        members = handlers(hook.wrapped)
        kinds = dict.fromkeys(need for member in members for need in member.needs if isinstance(need, type))
        is_routed = any(member.routing.trigger for member in members) and not routing.is_placed
        return evolve(routing, trigger=tuple(kinds), optional=True) if is_routed else routing
    decides = decides_of(hook.wrapped) if hook.decides is None else hook.decides
    return evolve(routing.implying(*trigger_of(hook.wrapped)), decides=decides)


def changes_weights(hook: AnyHook) -> bool:
    return any(getattr(part, "changes_weights", None) is True for part in contents(hook))


def _is_single(value: Any) -> TypeGuard[AnyHook]:
    return isinstance(value, AnyHook) and not value._hook_is_several


# State


def _keeps_its_own_state(hook: AnyHook) -> bool:
    return any(getattr(type(hook), name) is not getattr(AnyHook, name) for name in state.STATE_METHODS)


def hook_state(hook: AnyHook) -> Mapping[str, Any]:
    return {"wrapped": hook} if _keeps_its_own_state(hook) else state_inside(hook)


def state_inside(hook: AnyHook) -> Mapping[str, Any]:
    if hook._hook_is_several:
        return state.state_of(handlers(hook)).branches
    if isinstance(hook, Composed):
        return state.branches_of(handlers(hook)[0])
    if not isinstance(hook, Wrapper):
        return {}
    return hook_state(hook.wrapped) if isinstance(hook.wrapped, AnyHook) else state.state_in(hook.wrapped)


# Methods that are marked with `@on` or `@around`


def marked_methods(cls: type) -> dict[str, Wrapper]:
    """By name, in the order in which they are written."""
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return {name: value for name, value in members.items() if _is_marked(value)}


def marked_handlers(instance: Any, name: str) -> list[Handler]:
    """The handlers of an object's marked methods, which run beside its own call, ungated."""
    methods = marked_methods(type(instance)).values()
    return ungated(handler for method in methods for handler in handlers(method._hook_bound(instance, name)))


def _is_marked(value: Any) -> bool:
    return isinstance(value, Wrapper) and lacks_self(value) and handlers(value)[0].routing.is_placed


def lacks_self(hook: Wrapper) -> bool:
    return hook._is_a_method or (not hook._hook_is_several and signatures.is_method(contents(hook)[-1]))


def has_only_marked_methods(value: Any) -> bool:
    call = next((vars(base)["__call__"] for base in type(value).__mro__ if "__call__" in vars(base)), None)
    has_no_plain_call = call is None or call is call_marked_methods or _is_marked(call)
    return has_no_plain_call and bool(marked_methods(type(value)))


def call_marked_methods(instance: Any, event: Any) -> Any:
    """The `__call__` of a subclass that defines none."""
    methods = [getattr(instance, name) for name in marked_methods(type(instance))]
    return call_as_one(toolz.mapcat(handlers, methods), event)


# What a user's object says about itself, whether or not it has the base class


def trigger_of(wrapped: Any) -> Trigger:
    """Its `trigger`, if that holds event classes. Otherwise the attribute means something else."""
    kinds = as_tuple(getattr(wrapped, "trigger", ()))
    return kinds if _are_events(kinds) else ()


def decides_of(wrapped: Any) -> tuple[str, ...] | None:
    """Its `decides`, if that holds fields of a directive."""
    fields = as_tuple(getattr(wrapped, "decides", None))
    return fields if all(isinstance(name, str) and name in ACTIONS for name in fields) else None


def priorities(n: float | Mapping[type[TrainingEvent], float]) -> tuple[tuple[type[TrainingEvent], float], ...]:
    """A priority for all events, or one by event, as pairs."""
    by_event = dict(n) if isinstance(n, Mapping) else {TrainingEvent: n}
    check_events("priority", tuple(by_event))
    return tuple((kind, checks.number("A priority", value, "[-inf, inf]")) for kind, value in by_event.items())


def check_events(subject: str, kinds: tuple[Any, ...]) -> None:
    if not kinds or not _are_events(kinds):
        raise TypeError(f"{subject} takes event classes, such as hooklib.EpochStarted, not {kinds!r}.")


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Several values, or one that lacks its comma."""
    return tuple(value) if isinstance(value, tuple | list | set | frozenset) else (value,)


def _are_events(kinds: tuple[Any, ...]) -> bool:
    return all(isinstance(kind, type) and issubclass(kind, TrainingEvent) for kind in kinds)
