"""`Lineup`: keeps a table in step with a list of hooks that may change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from weakref import WeakMethod

from hooklib.core.dispatch.handler import Handler
from hooklib.core.dispatch.table import Table
from hooklib.core.hooks.hook import TrainerHook, handlers, with_fresh_gates


class Lineup:
    """A hook that stays in the list keeps its handlers, and so the counts of its gates.

    A run's lineup has gates of its own, which count apart from every other run's. Its `admit` method sees the
    handlers, and fills the table or refuses them. That is held weakly, so that a registry keeps no run alive.
    """

    def __init__(self, table: Table, admit: Callable[[list[Handler]], None] | None = None) -> None:
        self.table = table
        self._admit = WeakMethod(admit) if admit else None
        self._placed: list[tuple[TrainerHook, list[Handler]]] = []

    def arrange(self, hooks: Iterable[TrainerHook]) -> None:
        earlier: dict[int, list[list[Handler]]] = defaultdict(list)  # a hook may be listed twice
        for hook, own in self._placed:
            earlier[id(hook)].append(own)
        before = self._placed
        self._placed = [(hook, earlier[id(hook)].pop(0) if earlier[id(hook)] else self._place(hook)) for hook in hooks]
        admit = self._admit() if self._admit else None
        try:
            (admit or self.table.fill)([handler for _, own in self._placed for handler in own])
        except Exception:
            self._placed = before
            raise

    def _place(self, hook: TrainerHook) -> list[Handler]:
        return handlers(with_fresh_gates(hook) if self._admit else hook)
