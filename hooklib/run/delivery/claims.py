"""A user's object with state serves one run at a time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

from hooklib.core.dispatch.handler import Handler
from hooklib.core.hooks.state import reset, shared_state

_OWNERS: WeakValueDictionary[int, Claims] = WeakValueDictionary()


class Claims:
    def __init__(self) -> None:
        self.lost: str | None = None  # the name of a hook that a newer run has taken
        self._held: dict[int, tuple[Any, str]] = {}  # keeps the objects alive, and so their ids their own

    def take(self, handlers: Iterable[Handler]) -> None:
        """Take over and reset the objects that this run does not hold yet."""
        for handler in handlers:
            for shared in shared_state(handler):
                if id(shared) in self._held:
                    continue
                if earlier := _OWNERS.get(id(shared)):
                    earlier.give_up(shared)
                _OWNERS[id(shared)] = self
                self._held[id(shared)] = (shared, handler.name)
                reset(shared)

    def give_up(self, shared: Any) -> None:
        _, self.lost = self._held[id(shared)]

    def check(self) -> None:
        if self.lost:
            raise ValueError(
                f"A newer run has taken over {self.lost}, which holds state, so this run cannot go on. "
                "Give each run hooks of its own, for example with copy.deepcopy(hooks)."
            )
