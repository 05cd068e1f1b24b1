"""What holds for any data: how it is checked, how long it is, and how large a batch is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch

from hooklib.backend import trees


def check_data(name: str, data: Any) -> None:
    if not isinstance(data, Iterable) or isinstance(data, str | Mapping | torch.Tensor):
        raise TypeError(
            f"{name} must be an iterable of batches, not a {type(data).__name__}. "
            "Wrap a dataset in a DataLoader, and a single batch in a list."
        )


def no_batches(name: str) -> ValueError:
    return ValueError(
        f"{name} has no batch: it is empty, or is an iterator that has been used up. "
        "Pass something that can be gone over again, such as a DataLoader or a list."
    )


def length_of(data: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(data)
    return None


def size_of(batch: Any) -> int:
    """The length of its first tensor or array."""
    return next((len(leaf) for leaf in trees.tree_leaves(batch) if getattr(leaf, "ndim", 0)), 1)
