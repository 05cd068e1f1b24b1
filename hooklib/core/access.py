"""What every event carries: the objects of the run, and where the run is."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from attrs import field, frozen

EMPTY: Mapping[str, Any] = MappingProxyType({})
ON_ONE_RANK = ContextVar("ON_ONE_RANK", default=False)  # true while a hook runs that the other ranks leave out


def _alone(value: Any) -> list[Any]:
    return [value]


class _NothingFrozen:
    """For an event that no run has made."""

    def names(self, *, thorough: bool = True) -> frozenset[str]:
        return frozenset()

    def original(self, name: str) -> None:
        return None

    def completed(self, weights: Mapping[str, Any], keeper: str) -> dict[str, Any]:
        return dict(weights)


def _nowhere(*_: Any) -> Any:
    return []


@frozen(eq=False, slots=False)
class TrainingAccess:
    """The objects of the run. Those that the loop did not give are None.

    Args:
        model: The model that is trained.
        parameter_catalog: By name, each `.parameter` of the model with its `.group_id`.
        optimizer: The optimizer, or the first of several.
        scheduler: Its pure schedule or torch scheduler.
        scaler: The `GradScaler`, if the loss is scaled.
        device: Where the model is.
        max_epochs: The run's limit in epochs.
        max_steps: The run's limit in updates.
        extra: A dict that the run's hooks share. It is not saved.
        metrics: The latest value of each metric.
        history: The run's `History` so far.
        loss_fn: The `Trainer`'s loss function.
        batches_per_epoch: The length of the training data.
        training_passes: Gives a function for each training batch, which runs the model on that batch.
        host: The name of the loop, such as "Trainer" or "Lightning".
        real_rates: Gives the real learning rate of each parameter group.
        clock: Gives the seconds that the run has taken.
        is_replay: Whether the hooks are being tried on a recorded history, with no training.
        averaged_weights: By name, the tensors that stand in for the model's at validation. A hook that
            averages fills this dict, and `restore_best` and checkpoints read it.
        validating: Gives a context in which the `around("validation")` hooks are at work.
        counts_steps: Whether the run sees the updates. If not, as without an optimizer, its step stays 0.
        optimizers: Those that make one update together: all of a list, or else just `optimizer`.
        optimizer_name: In a dict of optimizers, the name of the one that is stepping, unless it is the first.
        step_clock: Gives the seconds that this process has trained, less those in validations and saves.
        gather: Gives the list of every rank's value. All ranks must call it together.
        groups: Gives the optimizers' parameter groups for an id, or for "all".
        clips_first: Whether the host clips the gradients before hooks see them.
        host_reports: The metrics that the host reports by itself, as far as they are known from the start.
        frozen: Knows the parameters that have not changed since the run began: see its `names`, `original` and
            `completed`.
        weights: Takes and restores copies of the run's weights, with those of the modules in `state=`.
        scored: Its `of(name)` tells which weights a metric's latest value scored: "live", "average", or None if
            nobody can know.
        best_saves: By tag, the values and paths of the checkpoints that `SaveBest` keeps.
        phase: How many phases have ended before this one. `use` ends one.
        record: Takes a hook's name and its values for the next row. `measure` calls it.
        check: Takes a directive, and raises `ValueError` if the run could not carry it out at the event in hand,
            together with those that hooks have returned there so far.
    """

    model: Any = field(default=None, repr=False)
    parameter_catalog: Mapping[str, Any] = field(default=EMPTY, repr=False)
    optimizer: Any = field(default=None, repr=False)
    scheduler: Any = field(default=None, repr=False)
    scaler: Any = field(default=None, repr=False)
    device: Any = None
    max_epochs: int | None = None
    max_steps: int | None = None
    extra: dict[str, Any] = field(factory=dict, repr=False)
    metrics: Mapping[str, float] = EMPTY
    history: Any = field(default=None, repr=False)
    loss_fn: Any = field(default=None, repr=False)
    batches_per_epoch: int | None = None
    training_passes: Callable[[], Iterable[Callable[[], Any]]] | None = field(default=None, repr=False)
    host: str = ""
    real_rates: Callable[[], list[float]] | None = field(default=None, repr=False)
    clock: Callable[[], float] = field(default=time.monotonic, repr=False)
    is_replay: bool = field(default=False, kw_only=True, repr=False)
    averaged_weights: dict[str, Any] = field(factory=dict, kw_only=True, repr=False)
    validating: Callable[[], AbstractContextManager[Any]] = field(default=nullcontext, kw_only=True, repr=False)
    counts_steps: bool = field(default=True, kw_only=True, repr=False)
    optimizers: tuple[Any, ...] = field(default=(), kw_only=True, repr=False)
    optimizer_name: str = field(default="", kw_only=True, repr=False)
    step_clock: Callable[[], float] = field(default=time.monotonic, kw_only=True, repr=False)
    gather: Callable[[Any], list[Any]] = field(default=_alone, kw_only=True, repr=False)
    groups: Callable[[str], list[dict[str, Any]]] = field(default=_nowhere, kw_only=True, repr=False)
    clips_first: bool = field(default=False, kw_only=True, repr=False)
    host_reports: tuple[str, ...] = field(default=(), kw_only=True, repr=False)
    frozen: Any = field(factory=_NothingFrozen, kw_only=True, repr=False)
    weights: Any = field(default=None, kw_only=True, repr=False)
    scored: Any = field(default=None, kw_only=True, repr=False)
    best_saves: dict[str, list[tuple[float, Any]]] = field(factory=dict, kw_only=True, repr=False)
    phase: int = field(default=0, kw_only=True, repr=False)
    record: Callable[[str, Mapping[str, Any]], Any] = field(default=_nowhere, kw_only=True, repr=False)
    check: Callable[[Any], Any] = field(default=_nowhere, kw_only=True, repr=False)


@frozen(slots=False)
class StepIdentity:
    """Where the run is.

    Args:
        epoch: The epoch, from 1.
        batch: The batch in that epoch, from 1.
        global_batch_step: The batch over all epochs, from 1.
        optimizer_step: How many updates have been applied.
        accumulation_index: The batch's place in its accumulation window, from 0.
        accumulation_steps: How many batches fill a window.
        rank: This process's rank.
        world_size: The number of ranks.
        attempted_updates: How many updates have been begun, with those that were skipped.
    """

    epoch: int = 0
    batch: int = 0
    global_batch_step: int = 0
    optimizer_step: int = 0
    accumulation_index: int = 0
    accumulation_steps: int = 1
    rank: int = 0
    world_size: int = 1
    attempted_updates: int = 0
