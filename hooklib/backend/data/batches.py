"""What holds for any data: how it is checked, how long it is, and the parts and the size of a batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from hooklib.backend import trees
from hooklib.core.errors import NoBatchesError

MASKED = -100
_TARGET_KEYS = ("labels", "targets")


def check_data(name: str, data: Any) -> None:
    if not isinstance(data, Iterable) or isinstance(data, str | Mapping | Tensor):
        raise TypeError(
            f"{name} must be an iterable of batches, not a {type(data).__name__}. "
            "Wrap a dataset in a DataLoader, and a single batch in a list."
        )


def no_batches(name: str) -> NoBatchesError:
    return NoBatchesError(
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


def split(batch: Any) -> tuple[Any, Any]:
    """The inputs and the targets. Several inputs make a tuple."""
    if isinstance(batch, (tuple, list)) and len(batch) > 1:
        return (batch[0], batch[1]) if len(batch) == 2 else (tuple(batch[:-1]), batch[-1])
    if isinstance(batch, Mapping):
        return batch, next((batch[key] for key in _TARGET_KEYS if key in batch), None)
    return batch, None


def join(batch: Any, inputs: Any, targets: Any) -> Any:
    """A batch in the form of `batch`, from what hooks have made of its parts."""
    if isinstance(batch, (tuple, list)) and len(batch) > 1:
        parts = [*inputs, targets] if len(batch) > 2 else [inputs, targets]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if isinstance(inputs, Mapping) and targets is not split(batch)[1]:
        return {**inputs, next((key for key in _TARGET_KEYS if key in inputs), "labels"): targets}
    return inputs


def weight_of(batch: Any, targets: Any, extras: Mapping[str, Any] | None) -> Any:
    """What the batch counts for: the `weight` that came with the loss, or else its size."""
    if extras is not None and "weight" in extras:
        weight = extras["weight"]
        return weight.detach().reshape(()).to(torch.float32, copy=True) if isinstance(weight, Tensor) else float(weight)
    if isinstance(targets, Tensor) and (shape := targets.shape):
        return shape[0]
    return size_of(batch)


def count_of_labels(labels: Tensor, is_causal: bool = False, masked: int = MASKED) -> Tensor:
    """Of those that cross-entropy takes its mean over. A causal model never predicts the first."""
    return ((labels[..., 1:] if is_causal else labels) != masked).sum()


def are_class_labels(targets: Any) -> bool:
    return isinstance(targets, Tensor) and targets.dtype == torch.long and targets.ndim > 0
