"""Long lists of numbers or rows go into a checkpoint as one tensor, which is much quicker to write."""

from __future__ import annotations

import array
import itertools
from collections.abc import Mapping
from typing import Any

from hooklib.backend import trees

_MARK = "hooklib.packed"
_LONG = 1000


def packed(items: list[Any]) -> dict[str, Any] | None:
    """None if the list is short, or of another kind."""
    kinds = set(map(type, items)) if len(items) >= _LONG else None
    if kinds == {float}:
        return {_MARK: _tensor(items)}
    if kinds != {dict}:
        return None
    values = list(itertools.chain.from_iterable(map(dict.values, items)))
    kinds = set(map(type, values))
    if not values or not kinds <= {int, float}:
        return None
    layouts: dict[tuple[Any, ...], int] = {}
    order = [layouts.setdefault((*row, *map(type, row.values())), len(layouts)) for row in items]
    described = [_described(layout) for layout in layouts]
    whole_numbers = [value for value in values if type(value) is int]
    if max(map(abs, whole_numbers), default=0) > 2**53 or not all(type(key) is str for one in described for key in one):
        return None
    return {_MARK: _tensor(values), "order": _tensor(order), "layouts": described}


def unpacked(state: Any) -> Any:
    """`state`, with the lists back in their places."""
    return trees.tree_map(lambda leaf: _list(leaf) if _is_packed(leaf) else leaf, state, is_leaf=_is_leaf)


def _described(layout: tuple[Any, ...]) -> dict[Any, bool]:
    """For each name, whether its value is a whole number."""
    half = len(layout) // 2
    return {name: kind is int for name, kind in zip(layout[:half], layout[half:], strict=True)}


def _tensor(numbers: list[Any]) -> Any:
    import torch

    return torch.frombuffer(array.array("d", numbers), dtype=torch.float64)


def _is_packed(value: Any) -> bool:
    return isinstance(value, Mapping) and _MARK in value


def _is_leaf(value: Any) -> bool:
    return _is_packed(value) or trees.is_record(value)


def _list(stored: Mapping[str, Any]) -> list[Any]:
    numbers: list[float] = stored[_MARK].tolist()
    if "order" not in stored:
        return numbers
    values = iter(numbers)
    layouts = [stored["layouts"][int(index)] for index in stored["order"].tolist()]
    return [{name: int(next(values)) if whole else next(values) for name, whole in one.items()} for one in layouts]
