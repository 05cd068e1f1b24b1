"""Getting batches onto a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from hooklib.backend import trees


def mover(device: torch.device) -> Callable[[Any], Any]:
    """The function that copies a batch of any form to `device`, without making the host wait for a GPU."""
    side = torch.cuda.Stream(device) if device.type == "cuda" else None

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return _moved(leaf, device) if _moves_itself(leaf) else leaf
        if side is None or not (type(leaf) is torch.Tensor and leaf.is_cpu and leaf.is_pinned()):
            return leaf.to(device, non_blocking=side is not None)
        # The host runs ahead of the GPU, so a copy on a stream of its own overlaps the step before it.
        # Nothing is read ahead, which keeps the random stream, and so a resume, exact.
        main = torch.cuda.current_stream(device)
        with torch.cuda.stream(side):
            copied = leaf.to(device, non_blocking=True)
        main.wait_stream(side)
        copied.record_stream(main)
        return copied

    return lambda batch: trees.tree_map(copy, batch, is_leaf=_moves_itself)


def _moves_itself(value: Any) -> bool:
    """Such an object knows which of its parts stay on the host, as a `PackedSequence`'s batch sizes do."""
    return callable(getattr(value, "to", None)) and not isinstance(value, Mapping)


def _moved(value: Any, device: torch.device) -> Any:
    moved = value.to(device)
    return value if moved is None else moved
