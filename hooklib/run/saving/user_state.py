"""The state that a user's own loop hands to `attach`: samplers, generators and counters."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, MutableMapping
from typing import Any

from hooklib.backend import randomness
from hooklib.backend.wrappers import is_module
from hooklib.core.errors import warn

_SMALL = 10_000  # elements


class UserState:
    """It is restored in place, so the loop's own variables go on from where they were."""

    def __init__(self, objects: Mapping[str, Any] | None = None) -> None:
        if not isinstance(objects, Mapping | None):
            raise TypeError(f"state maps names to objects, as in state={{'sampler': sampler}}, not {objects!r}.")
        self._objects = dict(objects or {})
        for name, value in self._objects.items():
            if not (_has_state_dict(value) or randomness.is_generator(value) or isinstance(value, MutableMapping)):
                raise TypeError(
                    f"state[{name!r}] is of type {type(value).__name__}, which cannot be restored in place. "
                    "Put it in a dict, or give it state_dict and load_state_dict."
                )

    def state_dict(self) -> dict[str, Any]:
        return {name: _state_of(value) for name, value in self._objects.items()}

    def quick_copy(self) -> dict[str, Any]:
        """One that is cheap enough for every pass. It shares the weights of modules, and large arrays."""
        return {
            name: _state_of(value) if is_module(value) or randomness.is_generator(value) else _copy(_state_of(value))
            for name, value in self._objects.items()
        }

    def load_state_dict(self, saved: Mapping[str, Any], generators: bool) -> None:
        for name in saved.keys() - self._objects.keys():
            warn(f"The saved state {name!r} has nowhere to go, and is left out. Pass attach(state={{{name!r}: ...}}).")
        for name, value in self._objects.items():
            if name not in saved:
                warn(f"There is no saved state for {name!r}, so it starts afresh.")
            elif _has_state_dict(value):
                value.load_state_dict(copy.deepcopy(saved[name]))
            elif isinstance(value, MutableMapping):
                value.update(copy.deepcopy(saved[name]))
            elif generators:
                randomness.set_state(value, saved[name])


def _has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _state_of(value: Any) -> Any:
    if _has_state_dict(value):
        return value.state_dict()
    return dict(value) if isinstance(value, Mapping) else randomness.state_of(value)


def _copy(state: Any) -> Any:
    if isinstance(state, dict):
        copied = copy.copy(state)
        for key, value in state.items():
            copied[key] = _copy(value)
        return copied
    if type(state) is list:
        return list(map(_copy, state)) if len(state) < 100 else list(state)
    if hasattr(state, "shape") and math.prod(state.shape) <= _SMALL:
        return state.detach().clone() if hasattr(state, "detach") else state.copy()
    return state
