"""A wrapped object with state serves one run at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from hooklib.core.dispatch import Handler
from hooklib.core.hooks import holders

_OWNERS: WeakValueDictionary[int, Claims] = WeakValueDictionary()


class Claims:
    def __init__(self) -> None:
        self.lost: str | None = None  # the name of a hook that a newer run has taken
        self._seen: WeakSet[Handler] = WeakSet()
        self._held: dict[int, tuple[Any, str]] = {}  # keeps the objects alive, and so their ids their own

    def take(self, handlers: Iterable[Handler]) -> None:
        """Take over and reset the objects that this run does not hold yet."""
        new = [handler for handler in handlers if handler not in self._seen]
        self._seen.update(new)
        for name, wrapped in _stateful(new):
            if id(wrapped) in self._held:
                continue
            if earlier := _OWNERS.get(id(wrapped)):
                earlier.lost = earlier._held[id(wrapped)][1]
            self._held[id(wrapped)], _OWNERS[id(wrapped)] = (wrapped, name), self
            if hasattr(wrapped, "reset"):
                wrapped.reset()

    def check(self) -> None:
        if self.lost:
            raise ValueError(
                f"A newer run has taken over {self.lost}, which holds state, so this run cannot go on. "
                "Give each run hooks of its own, for example with copy.deepcopy(hooks)."
            )


def _stateful(handlers: Iterable[Handler]) -> Iterator[tuple[str, Any]]:
    for handler in handlers:
        if (wrapped := holders(handler.hook).get("wrapped")) is not None:
            yield handler.name, wrapped
