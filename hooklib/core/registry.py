"""`HookRegistry`: a list of hooks that can be executed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from weakref import WeakSet

from hooklib.core import html
from hooklib.core.chains import HookLike, as_hook, as_hooks
from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch import Verdict, dispatch, merged
from hooklib.core.errors import suggest
from hooklib.core.events import TrainingEvent
from hooklib.core.hooks import TrainerHook
from hooklib.core.source import show
from hooklib.core.table import Table
from hooklib.core.transformers import on

F = TypeVar("F")
__tracebackhide__ = True


class HookRegistry:
    """Hooks in running order. Its repr shows which run at which event.

    >>> registry = HookRegistry([print | hl.call_every(2)])
    >>> for word in ["one", "two"]:
    ...     registry.execute(word)
    two
    """

    def __init__(self, hooks: HookLike = ()) -> None:
        self._hooks: list[TrainerHook] = []
        self._own = self._newest = Table()
        self._tables = WeakSet([self._own])
        self._decorated: dict[tuple[Any, ...], TrainerHook] = {}
        self.register_all(hooks)

    @property
    def hooks(self) -> list[TrainerHook]:
        return list(self._hooks)

    def register(self, hook: F) -> F:
        """Add a hook at the end, and return it."""
        self.register_all([hook])
        return hook

    def register_all(self, hooks: HookLike) -> None:
        self._arrange([*self._hooks, *as_hooks(hooks)])

    def remove(self, hook: HookLike) -> None:
        """Take out a hook, given as itself, as the object that it wraps, or by name."""
        found = [h for h in self._hooks if h is hook] or [h for h in self._hooks if _stands_for(h, hook)]
        if not found:
            hint = suggest(hook, [other.base_hook_name for other in self._hooks], "Hooks")
            raise ValueError(f"{show(hook)} is not registered. {hint}")
        self._arrange([other for other in self._hooks if other not in found])

    def on(self, *event_types: type[TrainingEvent]) -> Callable[[F], F]:
        """A decorator that registers a function. Defining it again, as when a cell is rerun, replaces it."""
        trigger = on(*event_types)

        def decorate(function: F) -> F:
            hook = trigger(function)
            root: Any = list(as_hook(function)._layers())[-1]
            origin = getattr(root, "wrapped", root)
            name = getattr(origin, "__qualname__", hook.base_hook_name)
            owner = id(getattr(origin, "__self__", None))
            key = (getattr(origin, "__module__", None), name, id(origin) if "<lambda>" in name else owner)
            old = self._decorated.get(key)
            hooks = [hook if other is old else other for other in self._hooks]
            self._arrange(hooks if old in self._hooks else [*hooks, hook])
            self._decorated[key] = hook
            return function

        return decorate

    def execute(self, obj: Any = None) -> TrainingDirective | None:
        """Call the hooks that an event triggers, or for any other object, all that have no trigger."""
        verdicts: list[Verdict] = []
        dispatch(self._own.routes.get(type(obj)) or self._own.route(type(obj)), obj, verdicts)
        return merged(verdicts) if verdicts else None

    def state_dict(self) -> dict[str, Any]:
        """Every hook's state, by name and metric. The gates are those of the latest run, if any."""
        return self._newest.state().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._newest.state().load_state_dict(state)

    def reset(self) -> None:
        for table in {self._own, self._newest}:
            table.state().reset()

    def __iter__(self) -> Iterator[TrainerHook]:
        return iter(self.hooks)

    def __len__(self) -> int:
        return len(self._hooks)

    def __contains__(self, hook: object) -> bool:
        return any(other is hook or _stands_for(other, hook) for other in self._hooks)

    def __reduce__(self) -> tuple[Any, ...]:
        return HookRegistry, (self._hooks,)

    def __repr__(self) -> str:
        listing = self._own.listing()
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
            for event, route in self._own.listing().items()
        ]
        return html.table(["event", "hooks, in running order"], rows)

    def _serve(self, table: Table) -> None:
        """Keep a run's table up to date with this registry."""
        table.arrange(self._hooks)
        self._tables.add(table)
        self._newest = table

    def _arrange(self, hooks: list[TrainerHook]) -> None:
        try:
            for table in list(self._tables):
                table.arrange(hooks)
        except Exception:  # a live run has refused the change
            for table in list(self._tables):
                table.arrange(self._hooks)
            raise
        self._hooks = hooks


def _stands_for(hook: TrainerHook, value: Any) -> bool:
    if isinstance(value, str):
        return hook.base_hook_name == value
    inside = [getattr(layer, name, None) for layer in hook._layers() for name in ("wrapped", "owner")]
    return any(item is value or (inspect.ismethod(value) and item == value) for item in inside)
