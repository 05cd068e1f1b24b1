"""Choosing a device, and getting batches onto it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from hooklib.backend import trees


def choose(device: str | torch.device) -> torch.device:
    """`"auto"` is CUDA, else MPS, else the CPU. Under `torchrun`, CUDA means this rank's GPU."""
    if device == "auto":
        alone = "LOCAL_RANK" not in os.environ
        device = (
            "cuda" if torch.cuda.is_available() else "mps" if alone and torch.backends.mps.is_available() else "cpu"
        )
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{device!r} is no device. Use 'auto', 'cpu', 'cuda', 'cuda:1' or 'mps'.") from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    backend = getattr(torch, chosen.type, None)
    count = backend.device_count() if backend and backend.is_available() else 0
    if chosen.index is None:
        current = torch.cuda.current_device() if count and chosen.type == "cuda" else 0
        chosen = torch.device(chosen.type, int(os.environ.get("LOCAL_RANK", current)))
    if chosen.index >= count:
        raise ValueError(
            f"device={device!r} is not available: torch sees {count} {chosen.type.upper()} devices. "
            "Use device='auto' or 'cpu', or install a build of torch for your hardware."
        )
    return chosen


def mover(device: torch.device) -> Callable[[Any], Any] | None:
    """The function that copies a batch to the device without making the host wait. The CPU needs none."""
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return lambda batch: trees.tree_map(lambda x: x.to(device) if _is_movable(x) else x, batch)
    side = torch.cuda.Stream(device)

    def copy(leaf: Any) -> Any:
        # The host runs ahead of the GPU, so a copy on a stream of its own overlaps the step before it.
        # Nothing is read ahead, which keeps the random stream, and so a resume, exact.
        if not (type(leaf) is torch.Tensor and leaf.is_cpu and leaf.is_pinned()):
            return leaf.to(device, non_blocking=True) if _is_movable(leaf) else leaf
        main = torch.cuda.current_stream(device)
        with torch.cuda.stream(side):
            copied = leaf.to(device, non_blocking=True)
        main.wait_stream(side)
        copied.record_stream(main)
        return copied

    return lambda batch: trees.tree_map(copy, batch)


def _is_movable(leaf: Any) -> bool:
    return callable(getattr(leaf, "to", None))
