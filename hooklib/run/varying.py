"""`vary`: a schedule for anything but the learning rate."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

from hooklib.backend.param_groups import Group, write
from hooklib.core import checks
from hooklib.core.errors import suggest
from hooklib.core.events import EpochStarted, ModelReady, OptimizerStepCompleted, TrainingEvent
from hooklib.core.hooks import signatures
from hooklib.core.hooks.hook import TrainerHook
from hooklib.core.text.reprs import given, show_call
from hooklib.core.transformers.measuring import measure
from hooklib.core.transformers.routing import on
from hooklib.schedules.schedule import RateFunction, as_schedule

Target = str | Callable[[float], Any]


def vary(
    target: Target,
    schedule: RateFunction,
    *,
    unit: Literal["epoch", "step"],
    base: float | None = None,
    name: str | None = None,
    group: str | int = "all",
) -> TrainerHook:
    """The hook that moves any value along a schedule: `schedule(base, t)` is in place before unit `t + 1` starts.

    Args:
        target: A field of the optimizer's groups, such as "weight_decay", or a function that is given each value.
        schedule: A pure schedule.
        unit: Whether it moves with each "epoch" or each "step".
        base: What the schedule starts from. For a field, it is by default each group's first value.
        name: The column that shows the value in the history. For a field, it is by default the field's name.
        group: For a field, the name or index of one parameter group, or "all".

    >>> hook = vary(print, hl.Exponential(0.5), unit="epoch", base=8.0, name="temperature")
    >>> trainer = hl.Trainer(model, optimizer, loss_fn, hooks=[hook], progress=False)
    >>> trainer.fit(train, max_epochs=2)["temperature"]
    8.0
    4.0
    [8.0, 4.0]
    """
    checks.choice("vary's unit", unit, ("epoch", "step"))
    if target == "lr":
        raise ValueError("vary is not for the learning rate. Pass its schedule as scheduler=, so that cuts hold.")
    if not isinstance(target, str):
        signatures.expect(target, 1, "vary", "of the new value, or the name of a field of the optimizer's groups,")
        if base is None or name is None:
            raise TypeError("vary needs base= and name= for a function: what to start from, and the column's name.")
    if base is not None:
        checks.number("vary's base", base, "(-inf, inf)")
    options = given(base=base, name=name, group=None if group == "all" else group)
    source = show_call("vary", target, schedule, unit=unit, **options)
    return _Vary(target, as_schedule(schedule), unit, base, name or str(target), str(group), source)


class _Vary(TrainerHook):
    decides = ()
    _bases: list[float]
    _t: int | None
    _value: float | None  # which is in place
    _used: float | None  # by the last update

    def __init__(
        self, target: Target, schedule: RateFunction, unit: str, base: float | None, name: str, group: str, source: str
    ) -> None:
        self._target = target
        self._schedule = schedule
        self._unit = unit
        self._base = base
        self._group = group
        self._source = source
        self.base_hook_name = "vary"
        self.parameters = {"unit": unit, "base": base, "name": name, "group": group}
        self.trigger = (OptimizerStepCompleted if unit == "step" else EpochStarted,)
        self.counts_epochs = unit == "epoch"
        self._hook_companions = (measure({name: self._shown}),)
        self.declare_metric(name)
        self.reset()

    def __call__(self, event: TrainingEvent, /) -> None:
        self._used = self._value if self._unit == "step" else None
        if self._time(event) != self._t:
            self._move_to(self._time(event), event)

    @on(ModelReady)
    def _start(self, event: ModelReady) -> None:
        self._move_to(self._time(event) if self._t is None else self._t, event)

    def _time(self, event: TrainingEvent) -> int:
        return event.step if self._unit == "step" else max(event.epoch - 1, 0)

    def _move_to(self, t: int, event: TrainingEvent) -> None:
        if event.access.is_replay:
            return
        self._t = t
        if not isinstance(self._target, str):
            self._value = self._scheduled(self._base)
            self._target(self._value)
            return
        groups = self._groups(self._target, event)
        self._bases += [float(group[self._target]) for group in groups[len(self._bases) :]]
        values = [self._scheduled(first if self._base is None else self._base) for first in self._bases]
        for group, value in zip(groups, values, strict=False):
            write(group, self._target, value)
        self._value = values[0]

    def _scheduled(self, base: Any) -> float:
        value = self._schedule(base, self._t or 0)
        return checks.number(f"The value of {self._source} at t={self._t}", value, "(-inf, inf)")

    def _groups(self, field: str, event: TrainingEvent) -> list[Group]:
        """Those of the chosen groups that have the field."""
        if event.optimizer is None:
            raise ValueError(f"{self._source} needs an optimizer: pass optimizer=...")
        chosen = event.access.groups(self._group)
        groups = [group for group in chosen if field in group]
        if not groups:
            raise ValueError(f"The optimizer has no field {field!r}. {suggest(field, chosen[0].keys() - {'params'})}")
        if not all(checks.is_number(group[field]) or hasattr(group[field], "fill_") for group in groups):
            raise TypeError(f"{field!r} is not one number. Give vary a function that sets it, with base= and name=.")
        return groups

    def _shown(self) -> float | None:
        """As for the rate, a row has the value of its last update."""
        return self._value if self._used is None else self._used

    def state_dict(self) -> dict[str, Any]:
        return {"t": self._t, "bases": list(self._bases), "used": self._used}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._t = state["t"]
        self._bases = list(state["bases"])
        self._used = state["used"]

    def reset(self) -> None:
        self._t = None
        self._bases = []
        self._value = None
        self._used = None
