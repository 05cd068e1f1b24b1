"""Copying an optimizer's state to the host, and putting it back. Its groups and rates are left as they are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hooklib.backend import trees, weights
from hooklib.backend.wrappers import optimized


def copy_state(optimizer: Any) -> dict[int, Any]:
    """By the place of each parameter."""
    state = getattr(optimizer, "state", {})
    own = {index: state[parameter] for index, parameter in enumerate(optimized(optimizer)) if parameter in state}
    copied: dict[int, Any] = trees.tree_map(weights.copy_of, own)
    return copied


def set_state(optimizer: Any, copied: Mapping[int, Any]) -> None:
    state = getattr(optimizer, "state", {})
    for index, parameter in enumerate(optimized(optimizer)):
        present = state.pop(parameter, {})
        if index in copied:
            entries = copied[index].items()
            state[parameter] = {key: _restored(value, present.get(key), key, parameter) for key, value in entries}


def _restored(value: Any, present: Any, key: str, parameter: Tensor) -> Any:
    """A tensor that is there stays the same object, since a compiled step holds on to it."""
    if isinstance(value, Tensor) and isinstance(present, Tensor) and present.shape == value.shape:
        return present.copy_(weights.sharded_like(present, value))

    def placed(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return weights.sharded_like(parameter, leaf).to("cpu" if key == "step" else parameter.device, copy=True)

    return trees.tree_map(placed, value)
