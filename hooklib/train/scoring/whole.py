"""The outputs for a whole set of data, joined on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from hooklib.backend import trees
from hooklib.core.hooks import signatures
from hooklib.core.text.reprs import name_of, show_call


def dataset_metric(f: Callable[[Any, Any], Any]) -> DatasetMetric:
    """A metric for `Trainer` that is computed once, on all of a validation set.

    It is for AUROC, macro F1 and the like, which a mean over batches gets wrong. It has no training column.

    Args:
        f: A function `f(outputs, targets)` of tensors on the CPU, which returns a number or a mapping of them.
            scikit-learn's functions take the targets first, so wrap them.

    >>> largest = dataset_metric(lambda outputs, targets: len(targets))
    >>> hl.Trainer(model, optimizer, loss_fn, metrics={"samples": largest}).evaluate(train)["samples"]
    24.0
    """
    signatures.expect(f, 2, "dataset_metric", "f(outputs, targets)")
    return DatasetMetric(f)


@frozen(eq=False, repr=False)
class DatasetMetric:
    function: Callable[[Any, Any], Any]

    @property
    def __name__(self) -> str:
        return name_of(self.function)

    def __repr__(self) -> str:
        return show_call("dataset_metric", self.function)


def on_host(outputs: Any) -> Any:
    """A copy, in at least fp32."""

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        is_half = leaf.dtype in (torch.float16, torch.bfloat16)
        return leaf.detach().to("cpu", torch.float32 if is_half else leaf.dtype, copy=True)

    return trees.tree_map(copy, outputs)


def joined(parts: Sequence[Any]) -> Any:
    """The batches' outputs as one, in their own structure. What has no axis, such as a loss, gets one by batch."""
    columns = zip(*(list(trees.with_paths(part, _is_by_sample)) for part in parts), strict=True)
    try:
        leaves = iter([_joined_leaves([leaf for _, leaf in column]) for column in columns])
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"The batches' outputs cannot be joined along their first axis ({error}). "
            "Pad all batches to one length, or return outputs of one shape for each sample."
        ) from error
    return trees.tree_map(lambda leaf: next(leaves), parts[0], is_leaf=_is_by_sample)


def _is_by_sample(value: Any) -> bool:
    """Whether it is a list with an item for each sample, such as texts or a detector's boxes, and no structure."""
    return isinstance(value, list) and not all(isinstance(item, Tensor) and item.ndim for item in value)


def _joined_leaves(leaves: list[Any]) -> Any:
    first = leaves[0]
    if isinstance(first, Tensor):
        return torch.cat(leaves) if first.ndim else torch.stack(leaves)
    if isinstance(first, list):
        return [item for leaf in leaves for item in leaf]
    return None if first is None else leaves
