"""Choosing a device, and getting modules, optimizer state and batches onto it."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hooklib.backend import trees
from hooklib.backend.gradients import parameters_of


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


def move_modules(modules: Iterable[nn.Module], device: torch.device, leaving: Collection[nn.Module] = ()) -> None:
    """Like `module.to(device)`, but each parameter stays the object that optimizers and tied layers hold."""
    for module in modules:
        parts = [part for part in module.modules() if part not in leaving]
        move_in_place([parameter for part in parts for parameter in part.parameters(recurse=False)], device)
        if len(parts) == len(list(module.modules())):
            module.to(device)  # for the buffers, and for whatever else the module does when it moves
        else:
            for part in parts:
                for name, buffer in part.named_buffers(recurse=False):
                    setattr(part, name, buffer.to(device))


def move_in_place(tensors: Iterable[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        if tensor.device == device:
            continue
        moved = tensor.data.to(device)
        if torch._has_compatible_shallow_copy_type(tensor, moved):
            tensor.data = moved
        else:
            torch.utils.swap_tensors(tensor, moved.as_subclass(type(tensor)).requires_grad_(tensor.requires_grad))


def move_state(optimizer: Any) -> None:
    """Bring the optimizer's state to where its parameters are."""
    state = getattr(optimizer, "state", None) or {}
    pairs = [(parameter, value) for parameter in parameters_of(optimizer) for value in _tensors(state.get(parameter))]
    if any(value.device != parameter.device for parameter, value in pairs):
        optimizer.load_state_dict(optimizer.state_dict())


def most_precise(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _tensors(entries: Any) -> list[Tensor]:
    return [value for value in entries.values() if isinstance(value, Tensor)] if isinstance(entries, dict) else []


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
