"""Functions from schedule to schedule."""

from __future__ import annotations

from typing import Any, ClassVar

from attrs import frozen

from hooklib.core import checks
from hooklib.schedules.schedule import RateFunction, Schedule, ScheduleTransformer, as_schedule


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


@frozen(repr=False)
class Then(Schedule):
    inner: Schedule
    second: Schedule
    at: int

    @property
    def length(self) -> int | None:
        second: int | None = getattr(self.second, "length", None)
        return second and self.at + second

    @property
    def parameters(self) -> dict[str, Any]:
        return self.inner.parameters | {"then": self.second, "at": self.at}

    def __call__(self, base_lr: float, t: int) -> float:
        return self.inner(base_lr, t) if t < self.at else self.second(base_lr, t - self.at)

    def __repr__(self) -> str:
        at = None if self.at == getattr(self.inner, "length", None) else self.at
        return f"{self.inner!r} | {_ThenStage(self.second, at)!r}"


@frozen(repr=False)
class _ThenStage:
    second: Schedule
    at: int | None

    def __call__(self, schedule: Schedule) -> Schedule:
        at = getattr(schedule, "length", None) if self.at is None else self.at
        if at is None:
            raise ValueError(f"{schedule!r} has no end. Say when the next one starts: then({self.second!r}, at=...).")
        return Then(schedule, self.second, at)

    def __repr__(self) -> str:
        return f"then({self.second!r}{'' if self.at is None else f', at={self.at}'})"


def then(schedule: RateFunction, *, at: int | None = None) -> ScheduleTransformer:
    """Go on with another schedule, which runs from its own `t = 0` on the same base.

    Args:
        schedule: The schedule that takes over.
        at: How many epochs or steps have finished by then. By default, the length of the schedule so far.

    >>> warm_stable_decay = hl.Constant() | warmup(2) | then(hl.Polynomial(2), at=4)
    >>> [warm_stable_decay(1.0, t) for t in range(7)]
    [0.5, 1.0, 1.0, 1.0, 1.0, 0.5, 0.0]
    """
    start = None if at is None else checks.whole_number("then's at", at)
    return ScheduleTransformer(_ThenStage(as_schedule(schedule), start))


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
