"""`Lineup`: keeps a table in step with a list of hooks that may change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol
from weakref import ref

from hooklib.core.dispatch.handler import Handler
from hooklib.core.dispatch.table import Table
from hooklib.core.hooks.hook import TrainerHook, handlers, with_fresh_gates


class Doorman(Protocol):
    def admit(self, given: list[Handler]) -> None: ...

    def admit_further(self, given: list[Handler]) -> bool: ...


class Lineup:
    """A hook that stays in the list keeps its handlers, and so the counts of its gates.

    A run's lineup has gates of its own, which count apart from every other run's. Its `doorman` sees the
    handlers, and fills the table or refuses them. That is held weakly, so that a registry keeps no run alive.
    """

    def __init__(self, table: Table, doorman: Doorman | None = None) -> None:
        self.table = table
        self._doorman = ref(doorman) if doorman else None
        self._placed: list[tuple[TrainerHook, list[Handler]]] = []

    def arrange(self, hooks: Iterable[TrainerHook]) -> None:
        earlier: dict[int, list[list[Handler]]] = defaultdict(list)  # a hook may be listed twice
        for hook, own in self._placed:
            earlier[id(hook)].append(own)
        before = self._placed
        self._placed = [(hook, earlier[id(hook)].pop(0) if earlier[id(hook)] else self._place(hook)) for hook in hooks]
        try:
            self._fill()
        except Exception:
            self._placed = before
            raise

    def append(self, hook: TrainerHook) -> None:
        """Most hooks can join at the end in a time that does not grow with the list."""
        own = self._place(hook)
        self._placed.append((hook, own))
        doorman = self._doorman and self._doorman()
        if not all(map(self.table.can_insert, own)) or (doorman and not doorman.admit_further(own)):
            self._fill()
        elif not doorman:
            for handler in own:
                self.table.insert(handler)

    def _fill(self) -> None:
        doorman = self._doorman and self._doorman()
        (doorman.admit if doorman else self.table.fill)([handler for _, own in self._placed for handler in own])

    def _place(self, hook: TrainerHook) -> list[Handler]:
        return handlers(with_fresh_gates(hook) if self._doorman else hook)
