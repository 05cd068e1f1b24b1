"""The stored form of a run's state: its mark and version, and values that load with `weights_only=True`.

Long lists of numbers or rows are packed into one tensor, which is much quicker to write.
"""

from __future__ import annotations

import array
import io
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from hooklib.backend import trees
from hooklib.backend.stores import Url
from hooklib.backend.wrappers import is_sharded
from hooklib.core.errors import CheckpointError

VERSION = 3
HEADER = {"format": "hooklib.checkpoint", "version": VERSION}
_PLAIN = {type(None), bool, int, float, complex, str, bytes}
_SAVED_IN_PLACE = ("cpu", "cuda", "mps", "meta")  # torch.save copies these to the host one at a time
_MARK = "hooklib.packed"
_LONG = 1000


class DamagedError(CheckpointError):
    """The file is cut off or corrupted, or was never a checkpoint."""


def check_format(state: Any, subject: str) -> None:
    if not isinstance(state, Mapping) or state.get("format") != HEADER["format"]:
        raise DamagedError(f"{subject} is not a hooklib checkpoint.")
    if state.get("version") not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{subject} has format version {state.get('version')!r}, and this hooklib reads up to "
            f"version {VERSION}. Upgrade hooklib to open a newer one."
        )


def storable(value: Any, path: tuple[Any, ...] = ()) -> Any:
    """`value` with NumPy scalars turned into numbers, or an error that says where the trouble is."""
    import torch

    kind = type(value)
    if is_sharded(value):
        return value
    if isinstance(value, torch.Tensor) and value.device.type not in _SAVED_IN_PLACE:
        return storable(value.detach().cpu(), path)
    if kind in _PLAIN or kind in (torch.Tensor, torch.nn.Parameter):
        return value
    if kind is Url:  # as from `CheckpointSaved.path`
        return str(value)
    if kind in (dict, OrderedDict, Counter):
        return kind({storable(key, path): storable(item, (*path, key)) for key, item in value.items()})
    if kind is list and (in_one_tensor := packed(value)):
        return in_one_tensor
    if kind in (list, tuple):
        return kind(storable(item, (*path, index)) for index, item in enumerate(value))
    if kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return storable(value.item(), path)
    try:
        torch.save(value, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception:
        raise CheckpointError(
            f"No checkpoint can be written: {' > '.join(filter(None, map(str, path)))} holds a {kind.__name__}, which "
            "cannot be loaded safely. Keep state in tensors, numbers, text, lists and dicts."
        ) from None
    return value


def check_parts(parts: Mapping[tuple[str, ...], Callable[[], Any]]) -> None:
    """Raise for a state that is not storable. One that cannot be had yet is passed over."""
    for path, state_dict in parts.items():
        try:
            state = state_dict()
        except Exception:
            continue
        storable(state, path)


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
    if max(map(abs, whole_numbers), default=0) > 2**53 or not all(
        type(key) is str for layout in described for key in layout
    ):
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
    return [
        {name: int(next(values)) if whole else next(values) for name, whole in layout.items()} for layout in layouts
    ]
