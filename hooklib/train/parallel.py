"""Joining a `torchrun` job."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from hooklib.backend import devices, gradients
from hooklib.backend.ranks import Ranks, current_ranks
from hooklib.backend.wrappers import (
    ddp_of,
    each_optimizer,
    has_fsdp1,
    is_sharded,
    outside_parameters,
    sharded_modules,
)
from hooklib.core.errors import warn


def join(device: torch.device) -> Ranks:
    """Under `torchrun`, start the process group, unless the script has."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave)
    elif "WORLD_SIZE" not in os.environ and not (dist.is_available() and dist.is_initialized()):
        _warn_of_lone_tasks()
    return current_ranks()


def prepare(model: torch.nn.Module, optimizer: Any, device: torch.device, ranks: Ranks) -> Any:
    """The model on its device, and in DDP if there are several ranks and nothing spreads it already."""
    if ranks.size > 1 and has_fsdp1(model):
        raise ValueError("Trainer cannot train a FullyShardedDataParallel (FSDP1) model. Shard it with fully_shard.")
    spread = bool(sharded_modules(model)) or ddp_of(model) is not None
    if not spread:
        devices.move_modules([model], device)
    place_optimizer(model, optimizer, device)
    if ranks.size == 1 or spread:
        return model
    return torch.nn.parallel.DistributedDataParallel(model, device_ids=[device] if device.type == "cuda" else None)


def place_optimizer(model: torch.nn.Module, optimizer: Any, device: torch.device) -> None:
    """Its state and its other parameters go to the model's device."""
    if not set(gradients.parameters_of(optimizer)) & set(model.parameters()):
        when = "after fully_shard" if any(map(is_sharded, model.parameters())) else "from model.parameters()"
        raise ValueError(f"The optimizer has none of this model's parameters, so nothing would train. Build it {when}.")
    outside = outside_parameters(model, optimizer).values()
    devices.move_in_place([parameter for parameter in outside if not is_sharded(parameter)], device)
    for member in each_optimizer(optimizer):
        devices.move_state(member)


def _warn_of_lone_tasks() -> None:
    counts = {"mpirun": os.environ.get("OMPI_COMM_WORLD_SIZE")}
    if "SLURM_PROCID" in os.environ:
        counts["srun"] = os.environ.get("SLURM_STEP_NUM_TASKS", os.environ.get("SLURM_NTASKS"))
    for launcher, count in counts.items():
        if int(count or 1) > 1:
            warn(
                f"This job has {count} tasks but no process group, so each trains a model of its own. For one model, "
                f"have {launcher} start torchrun, or call torch.distributed.init_process_group first."
            )


def _leave() -> None:
    """Not after an exception, which may be this rank's alone: NCCL would then wait for ever."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
