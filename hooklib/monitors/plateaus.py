"""Changing the learning rate on a plateau."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from attrs import define, evolve, field

from hooklib.core.checks import number, valid
from hooklib.core.directives import TrainingDirective, scale_lr
from hooklib.core.events import MetricsKnown, ModelReady, RunResumed, TrainingEvent
from hooklib.core.text.reprs import also_takes
from hooklib.core.transformers.routing import on
from hooklib.monitors.conditions import COOLDOWN, PATIENCE
from hooklib.monitors.filters import Filter, get_last
from hooklib.monitors.monitor import JUDGING_ARGUMENTS
from hooklib.monitors.patience import Patience
from hooklib.monitors.vocabulary import BestIs
from hooklib.monitors.watcher import Watcher, takes_effect
from hooklib.schedules import Constant, Schedule


@define(eq=False, repr=False, slots=False)
class _OnPlateau(Watcher):
    patience: Patience = field(default=0, on_setattr=takes_effect)
    best_is: BestIs | None = field(default=None, on_setattr=takes_effect)
    filter_fn: Filter = field(default=get_last, on_setattr=takes_effect)

    def __call__(self, event: TrainingEvent, /) -> TrainingDirective | None:
        return evolve(self._decide(event), reason=self._plateau.explain()) if self._plateau(event) else None

    @abstractmethod
    def _decide(self, event: TrainingEvent) -> TrainingDirective: ...


@also_takes(JUDGING_ARGUMENTS)
@also_takes(PATIENCE + COOLDOWN)
@define(eq=False, repr=False, slots=False)
class ReduceLROnPlateau(_OnPlateau):
    """Cuts the learning rate on the `patience`-th bad check in a row, on top of any schedule.

    torch's `patience=p` is `patience=p + 1` here.

    Args:
        factor: What each cut multiplies the rate by.
        min_lr: A cut goes no lower than this rate.
        group: The name or index of the one parameter group to cut, or "all".

    >>> hl.replay([ReduceLROnPlateau(patience=2, factor=0.5)], {"val_loss": [1] * 6})["lr"]
    [1.0, 1.0, 1.0, 0.5, 0.5, 0.25]
    """

    factor: float = field(default=0.1, validator=valid(number, "(0, 1)"))
    cooldown: int = field(default=0, on_setattr=takes_effect)
    min_lr: float = field(default=0.0, kw_only=True, validator=valid(number))
    group: str | int = field(default="all", kw_only=True)

    decides = ("lr_scales",)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        scale_lr(self.factor, group=self.group)  # which checks the group's form
        if self.group == "all":
            del self.parameters["group"]

    def _decide(self, event: TrainingEvent) -> TrainingDirective:
        return scale_lr(self.factor, group=self.group, min_lr=self.min_lr)

    @on(MetricsKnown)
    def _names_known(self, event: MetricsKnown) -> None:
        self._plateau.check_name(event)
        event.access.groups(str(self.group))  # which raises for one that is not there

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"group": "all"} | state)  # for pickles of 0.1.0


@also_takes(JUDGING_ARGUMENTS)
@also_takes(PATIENCE + COOLDOWN)
@define(eq=False, repr=False, slots=False)
class RestartScheduleOnPlateau(_OnPlateau):
    """Takes the schedule back to its start on the `patience`-th bad check in a row.

    >>> history = hl.replay([RestartScheduleOnPlateau(patience=2)], {"val_loss": [1] * 6})
    >>> [decision.epoch for decision in history.decisions]
    [3, 5]
    """

    cooldown: int = field(default=0, on_setattr=takes_effect)

    decides = ("restart_schedule",)

    def _decide(self, event: TrainingEvent) -> TrainingDirective:
        return TrainingDirective(restart_schedule=True)


@also_takes(JUDGING_ARGUMENTS)
@also_takes(PATIENCE + COOLDOWN)
@define(eq=False, repr=False, slots=False)
class ChangeSchedulerOnPlateauCallback(_OnPlateau):
    """Replaces a pure schedule by `get_scheduler`'s on a plateau. A resumed run repeats those calls.

    >>> class Decay(ChangeSchedulerOnPlateauCallback):
    ...     def get_scheduler(self, epoch, scheduler):
    ...         return hl.Exponential(0.5) | hl.restart_at(epoch)
    >>> hl.replay([Decay(patience=2)], {"val_loss": [1] * 5})["lr"]
    [1.0, 1.0, 1.0, 1.0, 0.5]
    """

    cooldown: int = field(default=0, on_setattr=takes_effect)

    decides = ("schedule",)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        self._epochs: list[int] = []

    @abstractmethod
    def get_scheduler(self, epoch: int, scheduler: Schedule) -> Callable[[float, int], float]:
        """The schedule that takes over from `scheduler` in this `epoch`. It goes on at the same `t`."""

    def _decide(self, event: TrainingEvent) -> TrainingDirective:
        current = event.access.scheduler or Constant()
        self._epochs.append(event.epoch)
        return TrainingDirective(schedule=self.get_scheduler(event.epoch, current))

    @on(ModelReady)
    def _check_schedule(self, event: ModelReady) -> None:
        if not isinstance(event.access.scheduler, Schedule | None):
            raise TypeError(f"{self!r} changes a pure schedule. Pass one, such as Cosine(100), as the scheduler.")

    @on(RunResumed)
    def _repeat(self, event: RunResumed) -> RunResumed:
        changes = [(epoch, functools.partial(self.get_scheduler, epoch)) for epoch in self._epochs]
        return evolve(event, schedule_changes=(*event.schedule_changes, *changes))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"epochs": list(self._epochs)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._epochs = list(state["epochs"])

    def reset(self) -> None:
        super().reset()
        self._epochs = []
