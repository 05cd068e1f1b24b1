"""`HookRegistry`: a list of hooks that can be executed."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from attrs import Factory, field, frozen

from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch.calling import HookDirective, dispatch, merged
from hooklib.core.dispatch.handler import Handler
from hooklib.core.dispatch.table import Routes
from hooklib.core.errors import suggest
from hooklib.core.events import TrainingEvent
from hooklib.core.hooks.handlers import contents, handlers
from hooklib.core.hooks.hook import HookLike, TrainerHook, as_hooks
from hooklib.core.hooks.state import state_of
from hooklib.core.text import html
from hooklib.core.text.reprs import show
from hooklib.core.transformers.routing import on

F = TypeVar("F")
__tracebackhide__ = True


@frozen(eq=False)
class Entry:
    """A place in a registry. A hook that is listed twice has two."""

    hook: TrainerHook
    handlers: list[Handler] = field(default=Factory(lambda self: handlers(self.hook), takes_self=True))


class Follower(Protocol):
    """A run's view of a registry."""

    def follow(self, entries: Sequence[Entry], new: Sequence[Entry]) -> None:
        """The registry now has these `entries`, of which some are `new`. Raising refuses the change."""


class HookRegistry:
    """Hooks in running order. Its repr shows which run at which event, and a run follows later changes to it.

    Args:
        hooks: The hooks to start with.

    >>> registry = HookRegistry([print | hl.call_every(2)])
    >>> for word in ["one", "two"]:
    ...     registry.execute(word)
    two
    """

    def __init__(self, hooks: HookLike = ()) -> None:
        self._entries: list[Entry] = []
        self._routes = Routes()
        self._of_the_latest_run: Mapping[Entry, list[Handler]] = {}  # whose gates are its own
        self._followers: WeakSet[Follower] = WeakSet()
        self._decorated: list[Registration] = []
        self.register_all(hooks)

    @property
    def hooks(self) -> list[TrainerHook]:
        """The hooks, in the order in which they were added."""
        return [entry.hook for entry in self._entries]

    def register(self, hook: F) -> F:
        """Add `hook` at the end, and return it."""
        self.register_all([hook])
        return hook

    def register_all(self, hooks: HookLike) -> None:
        """Add all of `hooks` at the end, or none if a live run refuses one."""
        new = list(map(Entry, as_hooks(hooks)))
        self._change_to(self._entries + new, new)

    def remove(self, hook: HookLike) -> None:
        """Take out `hook`, which is given as itself, as the object that it wraps, or by name."""
        found = [entry for entry in self._entries if entry.hook is hook]
        found = found or [entry for entry in self._entries if _stands_for(entry.hook, hook)]
        if not found:
            hint = suggest(hook, [entry.hook.base_hook_name for entry in self._entries], "Hooks")
            raise ValueError(f"{show(hook)} is not registered. {hint}")
        self._change_to([entry for entry in self._entries if entry not in found], [])

    def on(self, *event_types: type[TrainingEvent]) -> Callable[[F], F]:
        """A decorator that registers a function for these `event_types`.

        Defining the function again, or running the same notebook cell again, replaces it.
        """
        trigger = on(*event_types)

        def decorate(function: F) -> F:
            new = Registration.of(trigger(function), sys._getframe(1))
            outdated = [old.hook for old in self._decorated if new.replaces(old)]
            replaced = [entry for entry in self._entries if entry.hook in outdated]
            entries = [entry for entry in self._entries if entry not in replaced]
            added = Entry(new.hook)
            entries.insert(min(map(self._entries.index, replaced), default=len(entries)), added)
            self._change_to(entries, [added])
            listed = self.hooks
            self._decorated = [registration for registration in [*self._decorated, new] if registration.hook in listed]
            return function

        return decorate

    def execute(self, obj: Any = None) -> TrainingDirective | None:
        """Call hooks with `obj`, and return their merged directive.

        An event goes to the hooks that it triggers, and any other object to all that have no trigger.
        """
        directives: list[HookDirective] = []
        dispatch(self._routes[type(obj)], obj, directives)
        return merged(directives) if directives else None

    def state_dict(self) -> dict[str, Any]:
        """Every hook's state, by name and metric. The gates are those of the latest run, if any."""
        return state_of(self._latest_handlers()).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a `state` that `state_dict` gave."""
        state_of(self._latest_handlers()).load_state_dict(state)

    def reset(self) -> None:
        """Reset every hook and gate."""
        state_of(self._routes.handlers).reset()
        if self._of_the_latest_run:
            state_of(self._latest_handlers()).reset()

    def __getitem__(self, name: str) -> TrainerHook:
        """The hook of this `name`."""
        return self._named(name).hook

    def __setitem__(self, name: str, hook: HookLike) -> None:
        """Put `hook` in the place of the one of this `name`."""
        place = self._entries.index(self._named(name))
        new = list(map(Entry, as_hooks(hook)))
        self._change_to([*self._entries[:place], *new, *self._entries[place + 1 :]], new)

    def __iter__(self) -> Iterator[TrainerHook]:
        return iter(self.hooks)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, hook: object) -> bool:
        return any(_stands_for(entry.hook, hook) for entry in self._entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return HookRegistry, (self.hooks,)

    def __repr__(self) -> str:
        listing = self._routes.listing()
        width = max(map(len, listing), default=0)
        lines = [
            f"{'' if index else event:{width}}  {handler.label}"
            for event, route in listing.items()
            for index, handler in enumerate(route)
        ]
        return "\n".join(lines) or "HookRegistry()"

    def _repr_html_(self) -> str:
        rows = [
            (event, html.joined((html.pill(handler.label) for handler in route), " \N{RIGHTWARDS ARROW} "))
            for event, route in self._routes.listing().items()
        ]
        return html.table(["event", "hooks, in running order"], rows)

    def _named(self, name: str) -> Entry:
        if not isinstance(name, str):
            raise TypeError(f"A registry is indexed by name. For a place, use .hooks[{name!r}].")
        found = [entry for entry in self._entries if entry.hook.base_hook_name == name]
        if len(found) > 1:
            raise KeyError(f"{len(found)} hooks are called {name!r}. Tell them apart with | named(...).")
        if not found:
            names = [entry.hook.base_hook_name for entry in self._entries]
            raise KeyError(f"No hook is called {name!r}. {suggest(name, names, 'Hooks')}")
        return found[0]

    def _latest_handlers(self) -> list[Handler]:
        return [handler for entry in self._entries for handler in self._of_the_latest_run.get(entry, entry.handlers)]

    def _change_to(self, entries: list[Entry], new: list[Entry]) -> None:
        before = self._entries
        try:
            self._announce(entries, new)
        except Exception:  # a live run has refused the change
            self._announce(before, [])
            raise

    def _announce(self, entries: list[Entry], new: list[Entry]) -> None:
        self._entries = entries
        self._routes.fill(handler for entry in entries for handler in entry.handlers)
        for follower in list(self._followers):
            follower.follow(self._entries, new)  # to which a hook's set-up may have added meanwhile


def as_registry(hooks: HookLike) -> HookRegistry:
    return hooks if isinstance(hooks, HookRegistry) else HookRegistry(hooks)


def subscribe(registry: HookRegistry, follower: Follower, its_handlers: Mapping[Entry, list[Handler]]) -> None:
    """Tell a run of all this registry's hooks, now and after each change. It is held weakly."""
    follower.follow(registry._entries, registry._entries)
    registry._followers.add(follower)
    registry._of_the_latest_run = its_handlers


def _stands_for(hook: TrainerHook, value: Any) -> bool:
    if isinstance(value, str):
        return hook.base_hook_name == value
    return any(item is value or (inspect.ismethod(value) and item == value) for item in contents(hook))


@frozen(eq=False)
class Registration:
    """One use of `registry.on`. It tells a notebook cell that is run again from a second hook."""

    hook: TrainerHook
    origin: Any  # the function or object inside the hook
    definition: str | None  # its name, if a `def` statement gave it that very name
    code: CodeType  # which registered it,
    instruction: int  # and where in that code

    @classmethod
    def of(cls, hook: TrainerHook, caller: FrameType) -> Registration:
        origin = contents(hook)[-1]
        return cls(hook, origin, _definition(origin, caller.f_code), caller.f_code, caller.f_lasti)

    def replaces(self, earlier: Registration) -> bool:
        if self.origin is earlier.origin or (inspect.ismethod(self.origin) and self.origin == earlier.origin):
            return not set(self.hook.trigger).isdisjoint(earlier.hook.trigger) or not self.hook.trigger
        if self.definition:
            return self.definition == earlier.definition
        own_class = type(self.origin)
        earlier_class = type(earlier.origin)
        if own_class is not earlier_class and _path(own_class) == _path(earlier_class):
            return True
        compiled_again = self.code == earlier.code and self.code is not earlier.code
        return compiled_again and self.instruction == earlier.instruction


def _definition(origin: Any, caller: CodeType) -> str | None:
    """None for an object, a lambda, and a closure that some other function has made."""
    if not inspect.isfunction(origin) or origin.__name__ == "<lambda>":
        return None
    code = getattr(inspect.unwrap(origin), "__code__", None)
    is_local = "<locals>" in origin.__qualname__
    return None if is_local and not any(code is constant for constant in caller.co_consts) else _path(origin)


def _path(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"
