"""Choosing a device."""

from __future__ import annotations

import os

import torch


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
    count = _count(chosen.type)
    if chosen.index is None:
        chosen = torch.device(chosen.type, _own_index(chosen.type, count))
    if chosen.index >= count:
        raise ValueError(
            f"device={device!r} is not available: torch sees {count} {chosen.type.upper()} devices. "
            "Use device='auto' or 'cpu', or install a build of torch for your hardware."
        )
    return chosen


def _count(kind: str) -> int:
    if backend := getattr(torch, kind, None):
        return int(backend.device_count()) if backend.is_available() else 0
    try:  # a device that a plug-in brings has no module in torch
        torch.zeros(1, device=kind).item()
    except (RuntimeError, ImportError):
        return 0
    return 1


def _own_index(kind: str, count: int) -> int:
    if count <= 1:  # a scheduler may show each task its own GPU alone
        return 0
    return int(os.environ.get("LOCAL_RANK", torch.cuda.current_device() if kind == "cuda" else 0))
