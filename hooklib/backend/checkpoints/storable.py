"""Making sure, before it is written, that a state will load with `weights_only=True`."""

from __future__ import annotations

import io
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hooklib.backend.checkpoints.packing import packed
from hooklib.backend.wrappers import is_sharded
from hooklib.core.errors import CheckpointError

_PLAIN = {type(None), bool, int, float, complex, str, bytes, torch.Tensor, torch.nn.Parameter}
_SAVED_IN_PLACE = ("cpu", "cuda", "mps", "meta")  # torch.save copies these to the host one at a time


def storable(value: Any, path: tuple[Any, ...] = ()) -> Any:
    """`value` with NumPy scalars turned into numbers, or an error that says where the trouble is."""
    kind = type(value)
    if is_sharded(value):
        return value
    if isinstance(value, torch.Tensor) and value.device.type not in _SAVED_IN_PLACE:
        return storable(value.detach().cpu(), path)
    if kind in _PLAIN:
        return value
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
