"""Stepping and restarting any torch scheduler."""

from __future__ import annotations

import copy
import inspect
import warnings
from typing import Any

from hooklib.backend.param_groups import write
from hooklib.backend.wrappers import bare_optimizer, is_a
from hooklib.core.errors import RefusedError

_BOUNDS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")
_RATES = ("base_lrs", "_last_lr", "optimizer")


def is_torch_scheduler(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "step") and hasattr(value, "state_dict")


def check_length_is_in_epochs(scheduler: Any, max_epochs: int, updates_per_epoch: int | None) -> None:
    """For one that is about to be stepped by epoch because nobody has said otherwise."""
    if not is_a(scheduler, "OneCycleLR") or scheduler.total_steps <= max_epochs or updates_per_epoch == 1:
        return
    if scheduler.total_steps >= max_epochs * (updates_per_epoch or 1):
        raise ValueError(
            f"The OneCycleLR is {scheduler.total_steps} steps long, and would be stepped once in each of "
            f"{max_epochs} epochs. Pass schedule_unit='step', or 'epoch' if that is meant."
        )


class TorchSchedule:
    """A torch scheduler, with its state at `t = 0`, which is all that a restart needs."""

    def __init__(self, scheduler: Any, optimizer: Any, hosted: bool) -> None:
        if is_a(scheduler, "ReduceLROnPlateau"):
            raise TypeError(
                "torch's ReduceLROnPlateau cannot be the scheduler. Put hooklib.ReduceLROnPlateau among the "
                "hooks, with a patience that is greater by 1: it works on top of any schedule."
            )
        if bare_optimizer(getattr(scheduler, "optimizer", optimizer)) is not optimizer:
            raise ValueError(f"The {type(scheduler).__name__} belongs to another optimizer. Build it for this one.")
        self.step_argument = _required_argument(scheduler.step)
        if self.step_argument and not hosted:
            raise TypeError(
                f"Trainer cannot step {type(scheduler).__name__}, whose step() needs {self.step_argument!r}. "
                "Give it a pure schedule, such as Cosine(100) | warmup(5), or step it in a loop of your own."
            )
        self.scheduler = scheduler
        self._restarted_from: float | None = None  # its count then, until it has been seen to go on from its start
        self.optimizer = optimizer
        self.groups = len(optimizer.param_groups)
        self.start: dict[str, Any] | None = None
        if getattr(scheduler, "last_epoch", 0) <= 0:
            entries = [_scheduled_entries(group) for group in optimizer.param_groups]
            self.start = {"scheduler": copy.deepcopy(scheduler.state_dict()), "groups": entries}
            self.start["bounds"] = list(map(_bounds, optimizer.param_groups))

    def step(self, before_any_update: bool = False) -> None:
        """Step over the groups that the scheduler was built for. A later one would break it."""
        groups = self.optimizer.param_groups
        self.optimizer.param_groups = groups[: self.groups]
        try:
            if before_any_update:
                with warnings.catch_warnings(action="ignore", category=UserWarning):  # of the order of calls
                    self.scheduler.step()
            else:
                self.scheduler.step()
        finally:
            self.optimizer.param_groups = groups

    def restart(self) -> None:
        assert self.start is not None
        if self._restarted_from is None:
            self._restarted_from = getattr(self.scheduler, "last_epoch", None)
        self.scheduler.load_state_dict(copy.deepcopy(self.start["scheduler"]))
        for group, entries in zip(self.optimizer.param_groups, self.start["groups"], strict=False):
            for name, value in entries.items():
                write(group, name, value)

    def rebuild(self, start: dict[str, Any] | None) -> str | None:
        """After a load. If `start` shows other arguments, take them, and come to the same place. Returns which."""
        saved = self.start
        if not (start and saved and is_a(self.scheduler, "LRScheduler")):
            return None
        old, new = _arguments(saved), _arguments(start)
        changed = [name for name in new if name in old and old[name] != new[name]]
        if not changed:
            return None
        loaded = self.scheduler.state_dict()
        count = _count(loaded)
        self.start = start if "bounds" in changed else _at_the_rates_of(saved, start)
        self.restart()
        self._restarted_from = None
        for group, bounds in zip(self.optimizer.param_groups, self.start["bounds"], strict=False):
            group.update(bounds)
        for _ in range(count):
            self.step(before_any_update=True)
        unmoved = [name for name, value in _without_rates(vars(self.scheduler)).items() if new.get(name) == value]
        vars(self.scheduler).update({name: loaded[name] for name in unmoved if name in loaded and name not in changed})
        words = [f"{name} {old[name]} -> {new[name]}" if _is_short(new[name]) else f"other {name}" for name in changed]
        return f"{type(self.scheduler).__name__} now has {', '.join(words)}"

    @property
    def is_told_the_time(self) -> bool:
        """Whether the loop gives it the epoch or the step, as it does timm's, which no restart can undo."""
        return (
            any(word in self.step_argument for word in ("epoch", "step", "iter", "update")) or self.step_argument == "t"
        )

    @property
    def is_restart_unchecked(self) -> bool:
        return self._restarted_from is not None

    def check_restart_holds(self) -> None:
        """Call this when the loop has stepped it. Some of torch's own can be given the epoch, too."""
        reached = self._restarted_from
        self._restarted_from = None
        if reached is not None and 1 <= reached < self.scheduler.last_epoch:
            raise RefusedError(
                f"The restart of {type(self.scheduler).__name__} has not held, since the loop steps it with the epoch "
                "number. Call its step() without an argument, or use a pure schedule."
            )


def _required_argument(step: Any) -> str:
    parameters = inspect.signature(step).parameters.values()
    required = [
        parameter
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    return required[0].name if required else ""


def _scheduled_entries(group: dict[str, Any]) -> dict[str, Any]:
    cycled = ("momentum", "betas") if "base_momentum" in group else ()
    return {"lr": float(group["lr"])} | {name: group[name] for name in cycled if name in group}


def _bounds(group: dict[str, Any]) -> dict[str, float]:
    """The arguments that a cyclic scheduler keeps in the groups."""
    return {name: float(group[name]) for name in _BOUNDS if name in group} if "max_lr" in group else {}


def _arguments(start: dict[str, Any]) -> dict[str, Any]:
    bounds = {"bounds": start["bounds"]} if "bounds" in start else {}
    arguments: dict[str, Any] = _without_rates(start["scheduler"]) | bounds
    return arguments


def _without_rates(state: Any) -> Any:
    """They are the optimizer's, and so the checkpoint's."""
    if isinstance(state, dict):
        return {key: _without_rates(value) for key, value in state.items() if key not in _RATES}
    if isinstance(state, list | tuple):
        return list(map(_without_rates, state))
    return state.tolist() if hasattr(state, "tolist") else state


def _at_the_rates_of(saved: dict[str, Any], start: dict[str, Any]) -> dict[str, Any]:
    """`start`, had its optimizer been built with the saved run's rates."""
    start = copy.deepcopy(start)
    bases = _parts(saved["scheduler"])[-1].get("base_lrs", [])
    built = _parts(start["scheduler"])[-1].get("base_lrs", [])
    for group, base, other in zip(start["groups"], bases, built, strict=False):
        group["lr"] *= float(base / other) if other else 1.0
    for part in _parts(start["scheduler"]):
        part.update({"base_lrs": list(bases)} if "base_lrs" in part else {})
    return start


def _parts(state: dict[str, Any]) -> list[dict[str, Any]]:
    """A scheduler's state, and those of the schedulers inside it."""
    return [state, *(part for inner in state.get("_schedulers", ()) for part in _parts(inner))]


def _count(state: dict[str, Any]) -> int:
    return next((int(part["last_epoch"]) for part in _parts(state) if "last_epoch" in part), 0)


def _is_short(value: Any) -> bool:
    return isinstance(value, int | float | str)
