"""One optimizer's learning rates: a group's rate is its schedule times its factor.

Where nobody else moves the rate, `param_groups` shows the real one. Where someone else steps a scheduler,
it must find its own value there, so the real rate is only lent for the length of each update.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from attrs import define

from hooklib.backend.param_groups import Group, write
from hooklib.backend.schedulers import TorchSchedule, is_torch_scheduler
from hooklib.core import checks
from hooklib.schedules.schedule import RateFunction, as_schedule

_SAVED = ("base", "scheduled", "stretch", "factor")
_LEFT_BEHIND: WeakKeyDictionary[Any, list[_Rate]] = WeakKeyDictionary()


@define(eq=False)
class _Rate:
    base: float
    scheduled: float  # the schedule's value
    stretch: float = 1.0  # a new base over the one that a torch scheduler was built with
    factor: float = 1.0  # the cuts
    group: Group | None = None  # as last seen, with what was in it:
    seen: object = None  # the very object, so that even an equal value from outside is noticed
    shown: float = 0.0

    @property
    def real(self) -> float:
        return self.scheduled * self.stretch * self.factor


class Rates:
    """`scheduler` is a pure schedule, a torch scheduler or None. With `hosted`, someone else steps a torch one."""

    def __init__(self, optimizer: Any, scheduler: Any, per_step: bool, hosted: bool, foreign: bool = False) -> None:
        self.optimizer = optimizer
        self.per_step = per_step
        self.torch = TorchSchedule(scheduler, optimizer) if is_torch_scheduler(scheduler) else None
        self.original = None if self.torch or scheduler is None else as_schedule(scheduler)
        self.pure: RateFunction | None = self.original
        self.foreign = foreign or (hosted and self.torch is not None)
        self.t = 0
        self.used: list[float] | None = None  # the rates of the last update
        self._rates: list[_Rate] = []
        self._real: list[float] = []
        self._lent = False
        self._restarted = False  # and no update has used t = 0 yet
        self._unsettled = False  # whether an update needs more than a glance at the groups
        left = _LEFT_BEHIND.get(optimizer, []) if self.pure else []
        for group, earlier in zip(optimizer.param_groups, left, strict=False):
            if group["lr"] == earlier.shown:  # a new schedule starts from the base, not from an old one's end
                write(group, "lr", earlier.base)
        self.refresh()
        if self.pure:
            _LEFT_BEHIND[optimizer] = self._rates

    @property
    def scheduler(self) -> Any:
        return self.pure or (self.torch and self.torch.scheduler)

    def real(self) -> list[float]:
        self.refresh()
        return list(self._real)

    # Around an update

    def lend(self) -> None:
        """Make sure that the optimizer is about to use the real rates."""
        groups = self.optimizer.param_groups
        rates = self._rates
        if not self._unsettled and len(groups) == len(rates):
            index = 0
            for group in groups:
                if group["lr"] is not rates[index].seen:
                    break
                index += 1  # noqa: SIM113 (this is the hot path)
            else:
                return
        self.refresh()
        if self._restarted and self.foreign and self.torch:
            self._rewind()  # again, since the user's loop may have stepped its scheduler meanwhile
        self._lent = True
        self._show()

    def take_back(self, applied: bool) -> None:
        if applied:
            self.used = self._real
            self._restarted = False
        if self._lent:
            self._lent = False
            self._show()

    def advance(self) -> None:
        """A unit has finished: move the schedule, if it is ours to move."""
        if self._restarted and not (self.foreign and self.torch):
            self._restarted = False
            return
        self.t += 1
        if self.pure:
            self.refresh()
            self._evaluate()
        elif self.torch and not self.foreign:
            self.refresh()
            for group, rate in self._pairs():
                write(group, "lr", rate.scheduled)
            self.torch.step(before_any_update=self.used is None)
            self._adopt()

    # Directives

    def scale(self, index: int, factor: float, min_lr: float) -> None:
        rate = self._rates[index]
        if factor < 1 and rate.real * factor < min_lr:
            factor = min(min_lr / rate.real, 1.0) if rate.real else 1.0
        rate.factor *= factor
        self._show()

    def check_rebase(self, index: int) -> None:
        if self._torch_base(index) == 0:
            raise ValueError("A group whose scheduler was built with the rate 0 cannot be given another base.")

    def rebase(self, index: int, lr: float) -> None:
        rate = self._rates[index]
        built_with = self._torch_base(index)
        rate.factor = 1.0
        if built_with:
            rate.stretch = lr / built_with
        else:
            rate.base = rate.scheduled = lr
        self._evaluate()

    def restart(self) -> None:
        self.t = 0
        self._restarted = True
        if self.torch and not self.pure:
            self._rewind()
        self._evaluate()

    def replace(self, schedule: RateFunction) -> None:
        for rate in self._rates:
            rate.base = rate.base * rate.stretch
            rate.stretch = 1.0
        self.pure = as_schedule(schedule)
        self._evaluate()

    def check_schedule(self, schedule: RateFunction) -> None:
        for rate in self._rates:
            _rate_from(schedule, rate.base, self.t)

    # State

    def state_dict(self) -> dict[str, Any]:
        self.refresh()
        return {
            "t": self.t,
            "restarted": self._restarted,
            "used": self.used,
            "groups": [{name: getattr(rate, name) for name in _SAVED} for rate in self._rates],
            "scheduler": type(self.torch.scheduler).__name__ if self.torch else None,
            "start": self.torch and self.torch.start,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.pure = self.original
        self.refresh()
        self.t = state["t"]
        self._restarted = state["restarted"]
        self.used = state["used"]
        for rate, saved in zip(self._rates, state["groups"], strict=False):
            for name in _SAVED:
                if name != "scheduled" or not self.foreign or self._restarted:
                    setattr(rate, name, saved[name])
        if self.torch:
            self.torch.start = state["start"]
        self._show()

    # Keeping the groups and our record of them in agreement

    def refresh(self) -> None:
        """Take in new groups, and writes from outside, which count as the schedule's value."""
        groups = self.optimizer.param_groups
        self.foreign = self.foreign or (self.torch is None and "initial_lr" in groups[0])
        for group in groups[len(self._rates) :]:
            lr = float(group["lr"])
            self._rates.append(rate := _Rate(float(group.get("initial_lr", lr)) if self.torch else lr, lr))
            self._note(group, rate, lr)
            self._follow(len(self._rates) - 1)
        awaiting_restart = self._restarted and self.foreign and self.torch
        for group, rate in self._pairs():
            mark = _mark(group["lr"])
            if mark is rate.seen or (type(mark) is tuple and mark == rate.seen):
                continue
            lr = float(group["lr"])
            reloaded = group is not rate.group
            if not awaiting_restart and not (reloaded and lr == _as_stored(group, rate.shown)):
                rate.scheduled = rate.shown = lr
            self._note(group, rate, lr if awaiting_restart else rate.shown)
        self._show()

    def _rewind(self) -> None:
        assert self.torch
        self.torch.restart()
        self._adopt()

    def _adopt(self) -> None:
        """Read the values that a torch scheduler has just written."""
        assert self.torch
        for index, (group, rate) in enumerate(self._pairs()):
            self._note(group, rate, float(group["lr"]))
            if index < self.torch.groups:
                rate.scheduled = rate.shown
        self._evaluate()

    def _evaluate(self) -> None:
        for index in range(len(self._rates)):
            self._follow(index)
        self._show()

    def _follow(self, index: int) -> None:
        """Set a group's scheduled value, unless a torch scheduler does."""
        rate = self._rates[index]
        first = self._rates[0]
        if self.pure:
            rate.scheduled = _rate_from(self.pure, rate.base, self.t)
        elif self.torch and not self.foreign and index >= self.torch.groups and first.base:
            rate.scheduled = rate.base * first.scheduled / first.base

    def _show(self) -> None:
        for group, rate in self._pairs():
            lr = rate.real if self._lent or not self.foreign else rate.scheduled
            if lr != rate.shown:
                write(group, "lr", lr)
                self._note(group, rate, lr)
        self._real = [rate.real for rate in self._rates]
        self._unsettled = self._restarted or any(rate.shown != rate.real for rate in self._rates)

    def _note(self, group: Group, rate: _Rate, lr: float) -> None:
        rate.group = group
        rate.seen = _mark(group["lr"])
        rate.shown = lr

    def _torch_base(self, index: int) -> float | None:
        group = self.optimizer.param_groups[index]
        return float(group["initial_lr"]) if "initial_lr" in group and not self.pure else None

    def _pairs(self) -> zip[tuple[Group, _Rate]]:
        return zip(self.optimizer.param_groups, self._rates, strict=False)


def _mark(lr: Any) -> object:
    """What changes when `lr` is written to. For a tensor it can be had without a read from the device."""
    return (id(lr), lr._version) if hasattr(lr, "_version") else lr


def _as_stored(group: Group, lr: float) -> float:
    return float(group["lr"].new_tensor(lr)) if hasattr(group["lr"], "new_tensor") else lr


def _rate_from(schedule: RateFunction, base: float, t: int) -> float:
    lr = schedule(base, t)
    if type(lr) is float and 0 <= lr < 1e300:
        return lr
    return checks.number(f"The rate that {schedule!r} gives at t={t}", lr)
