"""Saving, loading and resetting whatever holds state inside hooks."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from hooklib.core.errors import warn

T = TypeVar("T")
Holders = dict[str, Any]  # by a key that survives reordering, the objects that hold a hook's state
STATE_METHODS = ("state_dict", "load_state_dict", "reset")


class Memory(dict[str, Any]):
    """The state of a gate."""

    def state_dict(self) -> dict[str, Any]:
        return dict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.clear()
        self.update(state)

    def reset(self) -> None:
        self.clear()


def held_by(wrapped: Any) -> Holders:
    """The wrapped object as a holder, if it has any of the state methods."""
    return {"wrapped": wrapped} if any(hasattr(wrapped, name) for name in STATE_METHODS) else {}


def numbered(pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    """A dict in which equal keys are told apart by their order: `a`, `a#2`."""
    seen: Counter[str] = Counter()
    result = {}
    for key, value in pairs:
        seen[key] += 1
        result[key if seen[key] == 1 else f"{key}#{seen[key]}"] = value
    return result


class Holdings:
    """Several holders as one."""

    def __init__(self, holders: Holders, owner: str = "") -> None:
        self.holders, self.owner = holders, owner

    def saved(self) -> Holders:
        """The holders that have something to save."""
        return {
            key: holder
            for key, holder in self.holders.items()
            if (holder.saved() if isinstance(holder, Holdings) else hasattr(holder, "state_dict"))
        }

    def state_dict(self) -> dict[str, Any]:
        return {key: holder.state_dict() for key, holder in self.saved().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        holders, where = self.saved(), f" in {self.owner}" if self.owner else ""
        for key in state:
            if key not in holders:
                warn(f"The saved state of {key}{where} has no hook to go to, and is left out.")
        for key, holder in holders.items():
            if key not in state:
                warn(f"There is no saved state for {key}{where}, so it starts afresh.")
                Holdings({key: holder}).reset()
                continue
            try:
                holder.load_state_dict(_unshared(state[key]))
            except Exception as error:
                error.add_note(f"while loading the state of {key}{where}")
                raise

    def reset(self) -> None:
        for holder in self.holders.values():
            if hasattr(holder, "reset"):
                holder.reset()


def _unshared(state: Any) -> Any:
    """A copy of the containers in `state`, so that one state can be loaded twice."""
    if isinstance(state, dict):
        state = copy.copy(state)
        for key, value in state.items():
            state[key] = _unshared(value)
    return list(map(_unshared, state)) if type(state) is list else state
