"""What a run with a folder refuses before training, since its checkpoints could not hold it."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Mapping
from typing import Any

from hooklib.backend import trees
from hooklib.backend.ranks import Ranks
from hooklib.backend.wrappers import has_fsdp1, is_a
from hooklib.run.optimizers import Optimizers


def check_sharding(model: Any, optimizers: Optimizers, ranks: Ranks) -> None:
    if any(is_a(rates.optimizer, "ZeroRedundancyOptimizer") for rates in optimizers):
        raise ValueError(
            "A ZeroRedundancyOptimizer's state cannot go into a checkpoint. "
            "Use fully_shard with a plain optimizer, or leave checkpoint_dir out."
        )
    if ranks.size > 1 and has_fsdp1(model):
        raise ValueError(
            "A FullyShardedDataParallel (FSDP1) model's optimizer cannot go into a checkpoint. "
            "Use fully_shard, or leave checkpoint_dir out."
        )


def check_schedulers(optimizers: Optimizers, saved_state: Callable[[], Any], thorough: bool) -> None:
    """Refuse a torch scheduler that works on an optimizer, and whose state is not in `saved_state()`.

    Nearly all leave `initial_lr` in the groups. To be `thorough` takes a search of the process's objects.
    """
    for rates in optimizers:
        is_suspect = thorough or any("initial_lr" in group for group in rates.optimizer.param_groups)
        if rates.torch or not is_suspect or not _schedulers_of(rates.optimizer):
            continue
        gc.collect()  # one that is no longer in use may still be around
        saved = [state for _, state in trees.with_paths(saved_state(), _is_a_schedulers) if _is_a_schedulers(state)]
        for scheduler in [] if saved else _schedulers_of(rates.optimizer):
            where = "state={'scheduler': ...}" if is_a(scheduler, "ReduceLROnPlateau") else "scheduler=, or in state="
            raise ValueError(
                f"A {type(scheduler).__name__} works on the optimizer, but checkpoints would lack its state, so a "
                f"resumed run would have other rates. Pass it as {where}. If it is not in use, delete it."
            )


def _is_a_schedulers(state: Any) -> bool:
    return isinstance(state, Mapping) and ("last_epoch" in state or "_schedulers" in state)


def _schedulers_of(optimizer: Any) -> list[Any]:
    """An optimizer does not know its schedulers. Each refers to it, by itself or through its `__dict__`."""
    if "torch" not in sys.modules:
        return []
    holders = gc.get_referrers(optimizer)
    attributes = [held for held in holders if type(held) is dict and "last_epoch" in held]
    holders += gc.get_referrers(*attributes) if attributes else []
    return [
        holder for holder in holders if issubclass(type(holder), sys.modules["torch"].optim.lr_scheduler.LRScheduler)
    ]
