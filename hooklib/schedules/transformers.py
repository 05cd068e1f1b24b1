"""Functions from schedule to schedule."""

from __future__ import annotations

from typing import Any, ClassVar

from attrs import frozen

from hooklib.core import checks
from hooklib.schedules.schedule import Schedule, ScheduleTransformer


@frozen(repr=False)
class _Piped(Schedule):
    inner: Schedule
    amount: Any
    name: ClassVar[str]
    parameter: ClassVar[str]

    @property
    def length(self) -> int | None:
        inner: int | None = getattr(self.inner, "length", None)
        return inner and inner + self._delay

    @property
    def _delay(self) -> int:
        return int(self.amount)

    @property
    def parameters(self) -> dict[str, Any]:
        return self.inner.parameters | {self.parameter: self.amount}

    def __repr__(self) -> str:
        return f"{self.inner!r} | {self.name}({self.amount})"


class Warmup(_Piped):
    name = "warmup"
    parameter = "warmup"

    def __call__(self, base_lr: float, t: int) -> float:
        if t < self.amount:
            return float(self.inner(base_lr, 0) * (t + 1) / self.amount)
        return self.inner(base_lr, t - self.amount)


class Rescale(_Piped):
    name = "rescale"
    parameter = "factor"
    _delay = 0

    def __call__(self, base_lr: float, t: int) -> float:
        return float(self.inner(base_lr, t) * self.amount)


class RestartAt(_Piped):
    name = "restart_at"
    parameter = "restart_at"

    def __call__(self, base_lr: float, t: int) -> float:
        return self.inner(base_lr, t - self.amount if t >= self.amount else t)


@frozen(repr=False)
class _Stage:
    kind: type[_Piped]
    amount: float

    def __call__(self, schedule: Schedule) -> Schedule:
        return self.kind(schedule, self.amount)

    def __repr__(self) -> str:
        return f"{self.kind.name}({self.amount})"


def warmup(length: int) -> ScheduleTransformer:
    """Climb in `length` equal steps to the schedule's first value, and only then start it.

    >>> [(hl.Constant() | warmup(4))(1.0, t) for t in range(5)]
    [0.25, 0.5, 0.75, 1.0, 1.0]
    """
    return ScheduleTransformer(_Stage(Warmup, checks.whole_number("warmup's length", length)))


def rescale(factor: float) -> ScheduleTransformer:
    """Multiply the schedule by `factor`.

    >>> (hl.Constant() | rescale(0.5))(1.0, 0)
    0.5
    """
    return ScheduleTransformer(_Stage(Rescale, checks.number("rescale's factor", factor, "(0, inf)")))


def restart_at(t: int) -> ScheduleTransformer:
    """Start the schedule again once `t` units have finished.

    >>> [(hl.Exponential(0.5) | restart_at(2))(1.0, t) for t in range(4)]
    [1.0, 0.5, 1.0, 0.5]
    """
    return ScheduleTransformer(_Stage(RestartAt, checks.whole_number("restart_at's t", t)))
