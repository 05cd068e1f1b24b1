"""`HookRegistry`: a list of hooks that can be executed."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from weakref import WeakSet

from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch.calling import Verdict, dispatch, merged
from hooklib.core.dispatch.table import Table
from hooklib.core.errors import suggest
from hooklib.core.events import TrainingEvent
from hooklib.core.hooks.hook import HookLike, TrainerHook, as_hooks, contents
from hooklib.core.hooks.state import state_of
from hooklib.core.lineup import Lineup
from hooklib.core.redefinition import Registration
from hooklib.core.text import html
from hooklib.core.text.reprs import show
from hooklib.core.transformers.routing import on

F = TypeVar("F")
__tracebackhide__ = True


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
        self._hooks: list[TrainerHook] = []
        self._table = Table()
        self._own = Lineup(self._table)
        self._newest = self._own  # or that of the latest run
        self._lineups = WeakSet([self._own])
        self._decorated: list[Registration] = []
        self.register_all(hooks)

    @property
    def hooks(self) -> list[TrainerHook]:
        """The hooks, in the order in which they were added."""
        return list(self._hooks)

    def register(self, hook: F) -> F:
        """Add `hook` at the end, and return it."""
        self.register_all([hook])
        return hook

    def register_all(self, hooks: HookLike) -> None:
        """Add all of `hooks` at the end, or none if a live run refuses one."""
        new = as_hooks(hooks)
        if len(new) != 1:  # they may name each other, in any order
            self._change_to([*self._hooks, *new])
            return
        count = len(self._hooks)
        self._hooks.append(new[0])
        try:
            for lineup in sorted(self._lineups, key=lambda lineup: lineup is not self._own):
                if len(self._hooks) == count + 1:
                    lineup.append(new[0])
                else:  # its set-up has registered more
                    lineup.arrange(self._hooks)
        except Exception:  # a live run has refused it
            self._arrange(self._hooks[:count])
            raise

    def remove(self, hook: HookLike) -> None:
        """Take out `hook`, which is given as itself, as the object that it wraps, or by name."""
        found = [own for own in self._hooks if own is hook] or [own for own in self._hooks if _stands_for(own, hook)]
        if not found:
            hint = suggest(hook, [own.base_hook_name for own in self._hooks], "Hooks")
            raise ValueError(f"{show(hook)} is not registered. {hint}")
        self._change_to([own for own in self._hooks if own not in found])

    def on(self, *event_types: type[TrainingEvent]) -> Callable[[F], F]:
        """A decorator that registers a function for these `event_types`.

        Defining the function again, or running the same notebook cell again, replaces it.
        """
        trigger = on(*event_types)

        def decorate(function: F) -> F:
            new = Registration.of(trigger(function), sys._getframe(1))
            replaced = [old.hook for old in self._decorated if old.hook in self._hooks and new.replaces(old)]
            hooks = [hook for hook in self._hooks if hook not in replaced]
            hooks.insert(min(map(self._hooks.index, replaced), default=len(hooks)), new.hook)
            self._change_to(hooks)
            self._decorated = [one for one in [*self._decorated, new] if one.hook in hooks]
            return function

        return decorate

    def execute(self, obj: Any = None) -> TrainingDirective | None:
        """Call hooks with `obj`, and return their merged directive.

        An event goes to the hooks that it triggers, and any other object to all that have no trigger.
        """
        verdicts: list[Verdict] = []
        dispatch(self._table.routes.get(type(obj)) or self._table.route(type(obj)), obj, verdicts)
        return merged(verdicts) if verdicts else None

    def state_dict(self) -> dict[str, Any]:
        """Every hook's state, by name and metric. The gates are those of the latest run, if any."""
        return state_of(self._newest.table.handlers).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a `state` that `state_dict` gave."""
        state_of(self._newest.table.handlers).load_state_dict(state)

    def reset(self) -> None:
        """Reset every hook and gate."""
        for lineup in {self._own, self._newest}:
            state_of(lineup.table.handlers).reset()

    def __iter__(self) -> Iterator[TrainerHook]:
        return iter(self.hooks)

    def __len__(self) -> int:
        return len(self._hooks)

    def __contains__(self, hook: object) -> bool:
        return any(_stands_for(own, hook) for own in self._hooks)

    def __reduce__(self) -> tuple[Any, ...]:
        return HookRegistry, (self._hooks,)

    def __repr__(self) -> str:
        listing = self._table.listing()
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
            for event, route in self._table.listing().items()
        ]
        return html.table(["event", "hooks, in running order"], rows)

    def _change_to(self, hooks: list[TrainerHook]) -> None:
        before = self._hooks
        try:
            self._arrange(hooks)
        except Exception:  # a live run has refused the change
            self._arrange(before)
            raise

    def _arrange(self, hooks: list[TrainerHook]) -> None:
        self._hooks = hooks
        for lineup in list(self._lineups):
            lineup.arrange(self._hooks)  # to which a hook's set-up may have added meanwhile


def as_registry(hooks: HookLike) -> HookRegistry:
    return hooks if isinstance(hooks, HookRegistry) else HookRegistry(hooks)


def follow(registry: HookRegistry, lineup: Lineup) -> None:
    """Bring a run's lineup up to date with this registry, now and after each change."""
    lineup.arrange(registry._hooks)
    registry._lineups.add(lineup)
    registry._newest = lineup


def _stands_for(hook: TrainerHook, value: Any) -> bool:
    if isinstance(value, str):
        return hook.base_hook_name == value
    return any(item is value or (inspect.ismethod(value) and item == value) for item in contents(hook))
