"""Joining a `torchrun` job."""

from __future__ import annotations

import atexit
import os
from typing import Any

import torch
import torch.distributed as dist

from hooklib.backend import gradients
from hooklib.backend.ranks import Ranks, current_ranks
from hooklib.backend.wrappers import is_a, is_sharded, sharded_modules, shells


def join(device: torch.device) -> Ranks:
    """Under `torchrun`, start the process group, unless the script has."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave)
    return current_ranks()


def prepare(model: torch.nn.Module, optimizer: Any, device: torch.device, ranks: Ranks) -> Any:
    """The model on its device, and in DDP if there are several ranks and nothing spreads it already."""
    spread = bool(sharded_modules(model)) or any(is_a(shell, "DistributedDataParallel") for shell in shells(model))
    if not spread:
        model.to(device)
        if getattr(optimizer, "state", None):
            optimizer.load_state_dict(optimizer.state_dict())  # which moves it to where the parameters are
    if not set(gradients.parameters_of(optimizer)) & set(model.parameters()):
        when = "after fully_shard" if any(map(is_sharded, model.parameters())) else "from model.parameters()"
        raise ValueError(f"The optimizer has none of this model's parameters, so nothing would train. Build it {when}.")
    if ranks.size == 1 or spread:
        return model
    return torch.nn.parallel.DistributedDataParallel(model, device_ids=[device] if device.type == "cuda" else None)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
