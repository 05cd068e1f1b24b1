"""One optimizer's learning rates: a group's rate is its schedule times its factor.

Where nobody else moves the rate, `param_groups` shows the real one. Where someone else writes it, as a scheduler does,
they must find their own value there, so the cuts are applied only for the length of each update.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from attrs import define

from hooklib.backend.param_groups import Group, options_of, write
from hooklib.backend.schedulers import TorchSchedule, is_torch_scheduler
from hooklib.backend.wrappers import has_rates, has_step_hooks
from hooklib.core import checks
from hooklib.core.errors import warn
from hooklib.schedules.schedule import RateFunction, as_schedule

_SAVED = ("base", "scheduled", "stretch", "factor", "written")
_HABIT = 2  # writes of the loop's. One may be a one-off, so until then a cut is still shown in the group.
_LEFT_BEHIND: WeakKeyDictionary[Any, list[_Rate]] = WeakKeyDictionary()  # by a run with a pure schedule
_LAST_SEEN: WeakKeyDictionary[Any, list[_Rate]] = WeakKeyDictionary()  # by any run


@define(eq=False)
class _Rate:
    base: float
    scheduled: float  # the schedule's value
    built: float  # the rate that the user's code built the group with
    written: bool = False  # whether `scheduled` came from outside
    stretch: float = 1.0  # a new base over the one that a torch scheduler was built with
    factor: float = 1.0  # the cuts
    group: Group | None = None  # as last seen, with what was in it:
    seen: object = None  # the very object, so that even an equal value from outside is noticed
    shown: float = 0.0

    @property
    def real(self) -> float:
        return self.scheduled * self.stretch * self.factor

    def take(self, lr: float) -> None:
        """A value from outside, as the schedule's."""
        self.scheduled = lr
        self.written = True


class Rates:
    """An optimizer that chooses its own rate has none here.

    Args:
        scheduler: A pure schedule, a torch scheduler or None.
        hosted: Whether someone else's loop steps the optimizer, and its torch scheduler.
        has_own_scheduler: Whether that loop steps a scheduler which is not given.
        writes_lr: Whether it has said that it sets the rates itself.
    """

    def __init__(
        self,
        optimizer: Any,
        scheduler: Any,
        per_step: bool,
        hosted: bool,
        has_own_scheduler: bool = False,
        writes_lr: bool = False,
    ) -> None:
        self.optimizer = optimizer
        self.per_step = per_step
        self.has_rates = has_rates(optimizer)
        self.sees_updates = not hosted or has_step_hooks(optimizer)
        self.torch = TorchSchedule(scheduler, optimizer, hosted) if is_torch_scheduler(scheduler) else None
        self.original = None if self.torch or scheduler is None else as_schedule(scheduler)
        self.pure: RateFunction | None = self.original
        self._check_can_follow()
        self.has_own_scheduler = has_own_scheduler or (hosted and self.torch is not None)
        self._writes_lr = writes_lr
        self._loop_writes = 0
        self.note: Callable[[str, str], None] = lambda who, what: None  # in the journal
        self.t = 0
        self.used: list[float] | None = None  # the rates of the last update
        self._rates: list[_Rate] = []
        self._real: list[float] = []
        self._cuts_applied = False
        self._restarted = False  # and no update has used t = 0 yet
        self._unanswered: list[Mapping[str, Any]] = []  # a resumed run's groups, until a hook sets a rate
        self._options = list(map(options_of, optimizer.param_groups))  # as the script built them
        self._other_options: list[str] = []  # than a resumed run's
        self.is_untouched = False  # by a cut, a new base, a restart or a pure schedule
        self._needs_a_look = False  # whether an update needs more than a quick check at the groups
        self._only_cuts = False  # whether the loop's scheduler sets the rates, and all that we do is to multiply them
        self._lone: _Rate | None = None  # the only group's, unless one of those two holds
        self._start_from_earlier_runs()

    @property
    def scheduler(self) -> Any:
        return self.pure or (self.torch and self.torch.scheduler)

    @property
    def is_written_by_the_loop(self) -> bool:
        return self.has_own_scheduler or self._writes_lr or self._loop_writes >= _HABIT

    def real(self) -> list[float]:
        self.refresh()
        return list(self._real)

    # Around an update

    def apply_cuts(self) -> None:
        """Make sure that the optimizer is about to use the real rates."""
        groups = self.optimizer.param_groups
        lone = self._lone
        if lone is not None and len(groups) == 1 and groups[0]["lr"] is lone.seen:
            return
        rates = self._rates
        are_known = len(groups) == len(rates)
        if self._only_cuts:
            if are_known and self._cut_numbers(groups):
                return
        elif are_known and not self._needs_a_look:
            index = 0
            for group in groups:
                if group["lr"] is not rates[index].seen:
                    break
                index += 1  # noqa: SIM113 (this is the hot path)
            else:
                return
        self.refresh()
        if not self._needs_a_look:
            return
        if self._restarted and self.has_own_scheduler and self.torch:
            self._rewind()  # again, since the user's loop may have stepped its scheduler meanwhile
        self._cuts_applied = True
        self._show()

    def undo_cuts(self, applied: bool) -> None:
        if applied:
            self.used = self._real
            self._restarted = False
        if self._cuts_applied:
            self._cuts_applied = False
            if self._only_cuts:
                self._uncut_numbers()
            else:
                self._show()

    def leave_real(self) -> None:
        """After a run: show the real rate to whoever looks, until `undo_cuts`."""
        self.refresh()
        self._cuts_applied = True
        self._show()

    def advance(self) -> None:
        """A unit has finished: move the schedule, if it is ours to move."""
        if self._restarted and not (self.has_own_scheduler and self.torch):
            self._restarted = False
            return
        self.t += 1
        if self.pure:
            self.refresh()
            self._evaluate()
        elif self.torch and not self.has_own_scheduler:
            self.refresh()
            self._write([rate.scheduled for rate in self._rates])
            self.torch.step(before_any_update=self.used is None)
            self._adopt()

    # Directives

    def scale(self, indices: Iterable[int], factor: float, min_lr: float) -> None:
        for rate in map(self._rates.__getitem__, indices):
            if factor < 1 and rate.real * factor < min_lr:
                rate.factor *= min(min_lr / rate.real, 1.0) if rate.real else 1.0
            else:
                rate.factor *= factor
        self._show()

    def check_rebase(self, index: int) -> None:
        if not self.has_rates:
            raise ValueError(f"This {type(self.optimizer).__name__} has no learning rate that could be set.")
        if self._torch_base(index) == 0:
            raise ValueError("A group whose scheduler was built with the rate 0 cannot be given another base.")

    def rebase(self, index: int, lr: float) -> None:
        rate = self._rates[index]
        built_with = self._torch_base(index)
        self._unanswered = []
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
            "groups": [{name: getattr(rate, name) for name in (*_SAVED, "built")} for rate in self._rates],
            "options": self._options,
            "per_step": self.per_step,
            "loop_writes": self._loop_writes,
            "scheduler": type(self.torch.scheduler).__name__ if self.torch else None,
            "start": self.torch and self.torch.start,
        }

    def load_state_dict(self, state: Mapping[str, Any], schedule: RateFunction | None, units_done: int) -> None:
        """`schedule` may be another than the saved run's. If it counts another unit, it goes on from `units_done`."""
        self.pure = schedule
        self._loop_writes = _HABIT  # so that loading the optimizer is not taken for a write over a cut
        self.refresh()
        self._loop_writes = state["loop_writes"]
        self._unanswered = [] if self._writes_lr else list(state["groups"])
        self._compare_options(state.get("options"))
        self.t = state["t"]
        self._restarted = state["restarted"]
        self.used = state["used"]
        for rate, saved in zip(self._rates, state["groups"], strict=False):
            was_left_real = math.isclose(
                rate.scheduled, saved["scheduled"] * saved["stretch"] * saved["factor"], rel_tol=1e-6
            )
            for name in _SAVED:
                if name != "scheduled" or not self.has_own_scheduler or self._restarted or was_left_real:
                    setattr(rate, name, saved[name])
        if self.torch:
            self.torch.start = state["start"]
        elif state["per_step"] not in (None, self.per_step):
            self.t = units_done
        for index, rate in enumerate(self._rates):
            if self.pure and not rate.written:
                self._follow(index)
        self._show()

    def drop_group(self, index: int) -> None:
        del self.optimizer.param_groups[index]
        del self._rates[index : index + 1]
        self._lone = None

    def follow_the_script(self, start: dict[str, Any] | None) -> str | None:
        """After a load: take up other arguments of the torch scheduler, which was built with this `start`."""
        change = self.torch.rebuild(start) if self.torch else None
        if change:
            self._unanswered = []
            self._adopt()
        return change

    def clear_cuts(self) -> None:
        self.refresh()
        for rate in self._rates:
            rate.factor = 1.0
        self._show()

    def warn_of_other_options(self) -> None:
        """Say so if the user has changed `lr` or another option in their code, and a resume has overruled it."""
        differences, self._other_options = self._other_options, []
        saved_groups, self._unanswered = self._unanswered, []
        remedy = "The saved options go on. To change one, have a hook return it in parameter_group_updates."
        for rate, saved in zip(self._rates, saved_groups, strict=False):
            real = saved["scheduled"] * saved["stretch"] * saved["factor"]
            known = [saved["built"], saved["base"] * saved["stretch"], saved["scheduled"], real]
            if saved["built"] is not None and not any(math.isclose(rate.built, lr, rel_tol=1e-6) for lr in known):
                differences.insert(0, f"lr={rate.built:.4g}, but the saved run's with {saved['built']:.4g}")
                remedy = f"The saved options go on. For the new rate, add set_lr({rate.built:.4g}) | on(ModelReady)."
                break
        if differences:
            warn(f"The optimizer was built with {'; with '.join(differences)}. {remedy}")

    def _compare_options(self, saved: list[dict[str, Any]] | None) -> None:
        """The optimizer has been loaded. An option that is now as the script wants it is no news."""
        groups = zip(self._options, saved or (), map(options_of, self.optimizer.param_groups), strict=False)
        differences = [
            f"{name}={value}, but the saved run's with {earlier[name]}"
            for built, earlier, now in groups
            for name, value in built.items()
            if name in earlier and value not in (earlier[name], now.get(name))
        ]
        self._other_options = list(dict.fromkeys([*self._other_options, *differences]))
        self._options = saved or self._options

    # Keeping the groups and our record of them in agreement

    def refresh(self) -> None:
        """Take in new groups, and writes from outside, which count as the schedule's value."""
        if not self.has_rates:
            return
        groups = self.optimizer.param_groups
        if not self.has_own_scheduler and self.torch is None and "initial_lr" in groups[0]:
            self._hand_over_to_a_scheduler()
        self._take_in_writes()
        is_mid_run = bool(self._rates)
        for group in groups[len(self._rates) :]:
            if is_mid_run:
                self._give_own_tensor(group)
            lr = float(group["lr"])
            built = float(group.get("initial_lr", lr))
            self._rates.append(rate := _Rate(built if self.torch else lr, lr, built))
            self._record(group, rate, lr)
            self._follow(len(self._rates) - 1)
        self._show()

    def _hand_over_to_a_scheduler(self) -> None:
        """The loop has built one, which took the rates that it found as its base, with any cut in them."""
        for rate in self._rates:
            if rate.shown != rate.scheduled:
                rate.scheduled = rate.shown
                rate.factor = 1.0
        self.has_own_scheduler = True

    def _take_in_writes(self) -> None:
        awaiting_restart = self._restarted and self.has_own_scheduler and self.torch
        written = []
        for group, rate in self._pairs():
            mark = _mark(group["lr"])
            if mark is rate.seen or (type(mark) is tuple and mark == rate.seen):
                continue
            lr = float(group["lr"])
            reloaded = group is not rate.group and lr == _as_stored(group, rate.shown)
            if not awaiting_restart and not reloaded:
                written.append((rate, lr))
            self._record(group, rate, rate.shown if reloaded and not awaiting_restart else lr)
        if not written:
            return
        if not self.is_written_by_the_loop:
            self._weigh_first_writes(written)
        else:
            for rate, lr in written:
                rate.take(lr)
        if self.torch:
            self.torch.check_restart_holds()

    def _cut_numbers(self, groups: list[Group]) -> bool:
        """A quick way to apply the cuts. It returns false, unless each rate is a number in a known group."""
        real = []
        for index, rate in enumerate(self._rates):
            group = groups[index]
            lr = group["lr"]
            if type(lr) is not float or group is not rate.group:
                return False
            if lr is not rate.seen:
                rate.scheduled = rate.seen = rate.shown = lr
                rate.written = True
            lr = rate.scheduled * rate.stretch * rate.factor
            if lr != rate.shown:
                group["lr"] = rate.seen = rate.shown = lr
                self._cuts_applied = True
            real.append(lr)
        self._real = real
        return True

    def _uncut_numbers(self) -> None:
        """And the quick way back."""
        groups = self.optimizer.param_groups
        for index, rate in enumerate(self._rates):
            if index >= len(groups) or groups[index] is not rate.group or type(rate.group["lr"]) is not float:
                self._show()
                return
            if rate.scheduled != rate.shown:
                rate.group["lr"] = rate.seen = rate.shown = rate.scheduled

    def _weigh_first_writes(self, written: list[tuple[_Rate, float]]) -> None:
        """Over a cut, the uncut value shows that the loop keeps a rate of its own. Any other is the real rate."""
        self._loop_writes += 1
        overwritten = []
        for rate, lr in written:
            if rate.factor == 1 or self._cuts_applied:
                rate.take(lr)
            elif math.isclose(lr, rate.scheduled, rel_tol=1e-6):
                rate.take(lr)
                self._loop_writes = _HABIT
            else:
                overwritten.append(f"{rate.real:.4g} -> {lr:.4g}")
                rate.factor = rate.factor if self.pure else 1.0  # a schedule goes on from here, with its cuts
                rate.take(lr / rate.factor / rate.stretch)
        if overwritten:
            self.note("the loop", f"lr {overwritten[0]}: group['lr'] was written over a cut")

    def _give_own_tensor(self, added: Group) -> None:
        """torch gives a new group the default's very tensor, which by now may hold another group's cut."""
        for group, rate in self._pairs():
            default = rate.scheduled if self.is_written_by_the_loop or rate.written else rate.built
            if group["lr"] is added["lr"] and hasattr(added["lr"], "clone") and default != rate.shown:
                added["lr"] = added["lr"].clone().fill_(default)

    def _start_from_earlier_runs(self) -> None:
        """A new schedule starts from the base, and not from where an old one has left the rate."""
        groups = self.optimizer.param_groups if self.has_rates else []
        seen = zip(groups, _LAST_SEEN.get(self.optimizer, []), strict=False)
        built = [earlier.built if group["lr"] == earlier.shown else None for group, earlier in seen]
        for group, earlier in zip(groups, _LEFT_BEHIND.get(self.optimizer, []) if self.pure else [], strict=False):
            if group["lr"] == earlier.shown:
                write(group, "lr", earlier.base)
        self.refresh()
        for rate, lr in zip(self._rates, built, strict=False):
            rate.built = rate.built if lr is None else lr
        _LAST_SEEN[self.optimizer] = self._rates
        if self.pure:
            _LEFT_BEHIND[self.optimizer] = self._rates

    def _check_can_follow(self) -> None:
        name = type(self.optimizer).__name__
        if self.pure and not self.has_rates:
            raise ValueError(f"This {name} has no learning rate that a schedule could set. Give it an lr.")
        if self.pure and self.per_step and not self.sees_updates:
            raise ValueError(f"{name} lacks torch's step hooks, so no schedule can move with its steps. Count epochs.")

    def _rewind(self) -> None:
        assert self.torch
        self.torch.restart()
        self._adopt()

    def _adopt(self) -> None:
        """Read the values that a torch scheduler has just written."""
        assert self.torch
        for index, (group, rate) in enumerate(self._pairs()):
            self._record(group, rate, float(group["lr"]))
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
            rate.written = False
        elif self.torch and not self.has_own_scheduler and index >= self.torch.groups and first.base:
            rate.scheduled = rate.base * first.scheduled / first.base

    def _show(self) -> None:
        self._real = [rate.real for rate in self._rates]
        shows_uncut = self.is_written_by_the_loop and self.sees_updates and not self._cuts_applied
        self._write([rate.scheduled for rate in self._rates] if shows_uncut else self._real)
        self._needs_a_look = self._restarted or any(rate.shown != rate.real for rate in self._rates)
        is_restarting = self._restarted or (self.torch and self.torch.is_restart_unchecked)
        self._only_cuts = self.has_own_scheduler and self.sees_updates and not (self.pure or is_restarting)
        is_lone = len(self._rates) == 1 and not (self._needs_a_look or self._only_cuts)
        self._lone = self._rates[0] if is_lone else None
        is_ours = self._needs_a_look or self.pure is not None
        self.is_untouched = not is_ours and all(rate.factor == rate.stretch == 1 for rate in self._rates)

    def _write(self, lrs: list[float]) -> None:
        """Groups that share a tensor go on sharing it, as long as they have one rate."""
        if all(lr == rate.shown for rate, lr in zip(self._rates, lrs, strict=False)):
            return
        groups = self.optimizer.param_groups
        first_lrs: dict[int, float] = {}
        for group, rate, lr in zip(groups, self._rates, lrs, strict=False):
            if hasattr(group["lr"], "clone") and first_lrs.setdefault(id(group["lr"]), lr) != lr:
                group["lr"] = group["lr"].clone()
                self._record(group, rate, rate.shown)
        changed = [index for index, (_, rate) in enumerate(self._pairs()) if lrs[index] != rate.shown]
        for index in changed:
            write(groups[index], "lr", lrs[index])
        for index in changed:
            self._record(groups[index], self._rates[index], lrs[index])

    def _record(self, group: Group, rate: _Rate, lr: float) -> None:
        if type(group["lr"]) is float and not self.is_written_by_the_loop:
            group["lr"] += 0.0  # a new object, so that a loop which writes one constant again and again is noticed
        rate.group = group
        rate.seen = _mark(group["lr"])
        rate.shown = lr

    def _torch_base(self, index: int) -> float | None:
        group = self.optimizer.param_groups[index]
        return float(group["initial_lr"]) if "initial_lr" in group and not self.pure else None

    def _pairs(self) -> zip[tuple[Group, _Rate]]:
        return zip(self.optimizer.param_groups, self._rates, strict=False)


def _mark(lr: Any) -> object:
    """What changes when `lr` is written to, without a read from the device. A tensor is held, to keep its id taken."""
    return (id(lr), lr._version, lr) if hasattr(lr, "_version") else lr


def _as_stored(group: Group, lr: float) -> float:
    return float(group["lr"].new_tensor(lr)) if hasattr(group["lr"], "new_tensor") else lr


def _rate_from(schedule: RateFunction, base: float, t: int) -> float:
    lr = schedule(base, t)
    if type(lr) is float and 0 <= lr < 1e300:
        return lr
    return checks.number(f"The rate that {schedule!r} gives at t={t}", lr)
