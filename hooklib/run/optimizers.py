"""All of a run's optimizers, and the directives that change them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from hooklib.backend import param_groups
from hooklib.backend.param_groups import Group
from hooklib.backend.wrappers import bare_optimizer, bare_scheduler
from hooklib.core import checks
from hooklib.core.directive_fields import RateScale
from hooklib.core.directives import ACTIONS, TrainingDirective
from hooklib.core.errors import suggest, warn
from hooklib.run.rates import Rates
from hooklib.schedules import Constant, stored
from hooklib.schedules.schedule import RateFunction, as_schedule

Change = Callable[[Any], Any]


class Optimizers:
    """The rates of each optimizer by name; a single one has the name "", and those of a list their index."""

    def __init__(
        self,
        optimizer: Any,
        scheduler: Any,
        unit: str,
        hosted: bool,
        with_own_scheduler: Collection[str] = (),
        writes_lr: bool = False,
    ) -> None:
        checks.choice("schedule_unit", unit, ("epoch", "step"))
        optimizers = _by_name(optimizer)
        schedulers = _schedulers_for(optimizers, scheduler)
        self.by_name: dict[str, Rates] = {}
        for name, member in optimizers.items():
            schedule = bare_scheduler(schedulers.get(name))
            self.by_name[name] = Rates(
                bare_optimizer(member), schedule, unit == "step", hosted, name in with_own_scheduler, writes_lr
            )
        self.unit = unit
        self.first = next(iter(self.by_name.values()), None)
        self.are_joint = isinstance(optimizer, list | tuple)  # and so make one update together
        self.counter = self.first  # whose steps are the run's
        self._have_stepped: list[Rates] = []  # since the last review
        self.groups_built = {name: len(rates.optimizer.param_groups) for name, rates in self.by_name.items()}
        self._own_groups: set[tuple[int, ...]] = set()  # those that were there when the run last paused or loaded
        self._given_groups: set[tuple[int, ...]] = set()  # those that came while it was not running

    def __iter__(self) -> Iterator[Rates]:
        return iter(self.by_name.values())

    @property
    def take_turns(self) -> bool:
        return len(self.by_name) > 1 and not self.are_joint

    def keep_a_journal(self, note: Callable[[str, str], None]) -> None:
        for rates in self:
            rates.note = note

    def clear_cuts_of(self, optimizer: Any) -> None:
        """Of those that go on into a new phase as `optimizer`."""
        staying = list(map(bare_optimizer, _by_name(optimizer).values()))
        for rates in self:
            if any(rates.optimizer is one for one in staying):
                rates.clear_cuts()

    def become(self, others: Optimizers) -> None:
        """In place, since all parts of the run hold this object."""
        vars(self).update(vars(others))

    def together(self) -> list[Rates]:
        """The first, with those that are part of its update."""
        return list(self) if self.are_joint else list(self)[:1]

    def start_turn(self, rates: Rates) -> None:
        """One of several that step on their own is about to."""
        if rates not in self._have_stepped:
            self._have_stepped.append(rates)
        if rates is self.first:
            self.counter = rates

    def review_counter(self) -> None:
        """After an epoch: if the one that counts has rested while another worked, that one takes over."""
        if self._have_stepped and self.counter not in self._have_stepped:
            self.counter = next(rates for rates in self if rates in self._have_stepped)
        self._have_stepped = []

    def _awaits_its_turn(self, rates: Rates) -> bool:
        """Whether it has never stepped while another has, as LBFGS after Adam."""
        return self.take_turns and rates.used is None and any(other.used is not None for other in self)

    def groups(self) -> list[tuple[str, Group]]:
        """Every group with its id."""
        return [(key, rates.optimizer.param_groups[index]) for key, rates, index in self._places()]

    def select(self, wanted: str) -> list[Group]:
        groups = self.groups()
        return [groups[index][1] for index in param_groups.select([key for key, _ in groups], wanted)]

    def record_given_groups(self) -> None:
        self._given_groups |= {_members(group) for _, group in self.groups()} - self._own_groups

    def record_own_groups(self) -> None:
        self._own_groups |= {_members(group) for _, group in self.groups()}

    def drop_added_groups(self, saved_counts: Mapping[str, int]) -> None:
        """Going back to a save undoes the groups that the run has added since, for it to add them again."""
        for name, rates in self.by_name.items():
            groups = rates.optimizer.param_groups
            for index in reversed(range(saved_counts[name], len(groups))):
                if _members(groups[index]) not in self._given_groups:
                    rates.drop_group(index)

    def _places(self) -> Iterator[tuple[str, Rates, int]]:
        """Each group's id, with its optimizer's rates and its index there."""
        for name, rates in self.by_name.items():
            for index, group in enumerate(rates.optimizer.param_groups):
                own_id = param_groups.group_id(group, index)
                yield f"{name}/{own_id}" if name else own_id, rates, index

    def _rated_ids(self) -> list[str]:
        """Of the groups that have a rate."""
        return [key for key, rates, _ in self._places() if rates.has_rates]

    def real(self) -> list[float]:
        return [lr for rates in self for lr in rates.real()]

    def columns(self, since_update: bool) -> dict[str, float]:
        """The rates for a row: those of the last update, if the epoch has had one."""
        used: list[float] = []
        for rates in self:
            last = rates.used if since_update and rates.used else []
            used += [*last, *rates.real()[len(last) :]]
        if len(used) < 2:
            return {"lr": used[0]} if used else {}
        return {"lr": used[0]} | {f"lr/{key}": lr for key, lr in zip(self._rated_ids(), used, strict=True)}

    def why_updates_are_unseen(self) -> str | None:
        if not self.by_name:
            return "it was given no optimizer: pass optimizer=..."
        for rates in self:
            if not rates.sees_updates:
                return f"{type(rates.optimizer).__name__} lacks torch's step hooks: pass the torch optimizer inside it"
        return None

    def obstacle(self, field: str) -> str | None:
        """Why a directive with this field cannot be carried out on these optimizers, if it cannot."""
        sets_rates = field in ("lr_scales", "schedule", "restart_schedule")
        needs_step_hooks = sets_rates and any(rates.is_written_by_the_loop for rates in self)
        is_in_an_update = ACTIONS[field].kind == "update" and field != "skip_scheduler_step"
        if (not self.by_name or is_in_an_update or needs_step_hooks) and (why := self.why_updates_are_unseen()):
            return why
        if sets_rates and not any(rates.has_rates for rates in self):
            return "its optimizer has no learning rate that could be changed: give it an lr"
        if field == "restart_schedule" and any(rates.torch.is_told_the_time for rates in self if rates.torch):
            return "the loop tells its scheduler the epoch, which would undo a restart: use a pure schedule"
        if field == "restart_schedule" and not any(rates.scheduler for rates in self):
            return "it has no schedule to restart: pass scheduler=..."
        if field == "scheduler_state_updates" and len([rates for rates in self if rates.torch]) != 1:
            return "that needs exactly one torch scheduler: pass scheduler=..."
        if field in ("schedule", "skip_scheduler_step") and any(rates.has_own_scheduler for rates in self):
            return "the loop steps a scheduler itself: use a pure schedule in its place"
        return None

    def apply(self, directive: TrainingDirective, parts: Sequence[TrainingDirective]) -> list[str]:
        """Carry out the merged directive, all or nothing, and say what each of its parts did to the rates."""
        before = self.real()
        rated_ids = self._rated_ids()
        planned = self.check(directive)
        if directive.scheduler_state_updates:
            (scheduler,) = (rates.torch.scheduler for rates in self if rates.torch)
            param_groups.update_scheduler(scheduler, directive.scheduler_state_updates)
        for rates in self:
            if directive.schedule is not None:
                rates.replace(directive.schedule)
            if directive.restart_schedule and rates.scheduler:
                rates.restart()
        for (_, rates, index), values in zip(self._places(), planned, strict=False):
            for name, value in values.items():
                if name == "lr":
                    rates.rebase(index, float(value))
                else:
                    param_groups.write(rates.optimizer.param_groups[index], name, value)
        shared = _difference(rated_ids, before, self.real())
        effects = []
        for part in parts:
            before = self.real()
            for scale in part.lr_scales:
                self._scale(scale, rated_ids)
            if part.lr_scales:
                effects.append(_difference(rated_ids, before, self.real()) or f"lr stays at {before[0]:.4g}")
            else:
                effects.append(shared if part.restart_schedule or part.schedule or part.parameter_group_updates else "")
        return effects

    def _scale(self, scale: RateScale, rated_ids: list[str]) -> None:
        chosen = set(param_groups.select(rated_ids, scale.group))
        first = 0
        for rates in (rates for rates in self if rates.has_rates):
            count = len(rates.optimizer.param_groups)
            indices = [index for index in range(count) if first + index in chosen]
            first += count
            if indices and not (scale.group == "all" and self._awaits_its_turn(rates)):
                rates.scale(indices, scale.factor, scale.min_lr)

    def state_dict(self) -> dict[str, Any]:
        return {
            name: rates.state_dict()
            | ({"counts": True} if rates is self.counter and rates is not self.first else {})
            | {"schedule": None if rates.pure is rates.original else stored.dump(rates.pure or Constant())}
            for name, rates in self.by_name.items()
        }

    def mismatch(self, state: Mapping[str, Any]) -> str | None:
        if state.keys() != self.by_name.keys():
            return f"its optimizers are {_names(state)}, and this run's are {_names(self.by_name)}"
        for name, rates in self.by_name.items():
            kind = rates.state_dict()["scheduler"]
            if kind != state[name]["scheduler"]:
                return f"its torch scheduler is {state[name]['scheduler']}, and this run's is {kind}"
        return None

    def lost_schedule(self, state: Mapping[str, Any]) -> str | None:
        """What is wrong if the saved run followed a schedule that was code, and this one was not built with it."""
        for name, rates in self.by_name.items():
            saved = state[name]["schedule"]
            if saved and "source" in saved and saved != stored.dump(rates.original or Constant()):
                return (
                    f"a hook had replaced its schedule by {saved['source']}, which is code and could not be saved. "
                    "Pass that as the scheduler"
                )
        return None

    def warn_of_other_options(self) -> None:
        for rates in self:
            rates.warn_of_other_options()

    def load_state_dict(self, state: Mapping[str, Any], changes: Sequence[Change], step: int, epochs_done: int) -> None:
        """`changes` lead from the original schedule to the saved one, where that was code and is not stored."""
        self.counter = next((rates for name, rates in self.by_name.items() if state[name].get("counts")), self.first)
        for name, rates in self.by_name.items():
            schedule = _schedule_to_resume(rates.original, state[name]["schedule"], changes)
            rates.load_state_dict(state[name], schedule, step if rates.per_step else epochs_done)

    def check(self, directive: TrainingDirective) -> list[dict[str, Any]]:
        """Raise unless it can be carried out. Returns the new values for each group, if any has some."""
        planned: list[dict[str, Any]] = []
        if directive.parameter_group_updates:
            ids, groups = map(list, zip(*self.groups(), strict=True))
            planned = param_groups.plan(groups, ids, directive.parameter_group_updates)
        for scale in directive.lr_scales:
            param_groups.select(self._rated_ids(), scale.group)
        for (_, rates, index), values in zip(self._places(), planned, strict=False):
            if "lr" in values:
                rates.check_rebase(index)
        for rates in self:
            if directive.schedule is not None:
                rates.check_schedule(as_schedule(directive.schedule))
            if directive.restart_schedule and rates.torch and not rates.pure and rates.torch.start is None:
                raise ValueError(
                    "The scheduler had already moved when the run got it, so its start is unknown. "
                    "Hand it over before stepping it or loading its state."
                )
        return planned


def _schedule_to_resume(
    original: RateFunction | None, replacement: dict[str, Any] | None, changes: Sequence[Change]
) -> RateFunction | None:
    rebuilt = original or Constant()
    for change in changes:
        rebuilt = as_schedule(change(rebuilt))
    if replacement is None:
        return original
    saved = stored.load(replacement)
    if not isinstance(saved, stored.Unstored):
        return saved
    if changes:
        return rebuilt
    if original and stored.dump(original) == replacement:
        return original
    warn(
        f"A hook had replaced the schedule by {saved!r}, which is code and was not saved, so the "
        "resume is not exact. Build it from hooklib.schedules, or pass it as the scheduler."
    )
    return original


def _members(group: Group) -> tuple[int, ...]:
    return tuple(map(id, group.get("params", ())))


def _by_name(optimizer: Any) -> dict[str, Any]:
    if optimizer is None:
        return {}
    if isinstance(optimizer, list | tuple):
        optimizers = {str(index): member for index, member in enumerate(optimizer)}
        if not optimizer or len(set(map(id, optimizer))) < len(optimizer):
            raise ValueError("A list of optimizers must have at least one, and each only once.")
    else:
        optimizers = dict(optimizer) if isinstance(optimizer, Mapping) else {"": optimizer}
    for candidate in optimizers.values():
        if isinstance(candidate, type) or not hasattr(candidate, "param_groups"):
            raise TypeError(
                f"optimizer must be a torch optimizer, a list of them or a dict by name, not {candidate!r}."
            )
    return optimizers


def _schedulers_for(optimizers: Mapping[str, Any], scheduler: Any) -> Mapping[str, Any]:
    if scheduler is None:
        return {}
    if not optimizers:
        raise ValueError("A scheduler needs its optimizer: pass optimizer=... as well.")
    if isinstance(scheduler, list | tuple):
        return _from_a_list(optimizers, scheduler)
    if not isinstance(scheduler, Mapping):
        owner = bare_optimizer(getattr(bare_scheduler(scheduler), "optimizer", None))
        owners = [name for name, optimizer in optimizers.items() if bare_optimizer(optimizer) is owner]
        return dict.fromkeys(owners or optimizers, scheduler)
    for name in scheduler.keys() - optimizers.keys():
        raise ValueError(
            f"There is no optimizer {name!r} for that scheduler. {suggest(name, filter(None, optimizers))}"
        )
    return scheduler


def _from_a_list(optimizers: Mapping[str, Any], schedulers: Sequence[Any]) -> dict[str, Any]:
    """A torch scheduler knows its optimizer, and any other goes by its place."""
    if len(schedulers) > len(optimizers):
        raise ValueError(f"There are {len(schedulers)} schedulers for {len(optimizers)} optimizers. Give each one.")
    found: dict[str, Any] = {}
    for place, scheduler in zip(optimizers, schedulers, strict=False):
        owners = _schedulers_for(optimizers, scheduler)
        name = next(iter(owners)) if len(owners) == 1 else place
        if scheduler is not None and found.setdefault(name, scheduler) is not scheduler:
            raise ValueError(f"Optimizer {name} has two schedulers. Join them with torch's ChainedScheduler.")
    return found


def _names(optimizers: Mapping[str, Any]) -> str:
    return ", ".join(name or "one without a name" for name in optimizers) or "none"


def _difference(ids: list[str], before: list[float], after: list[float]) -> str:
    changes = {
        key: f"{old:.4g} -> {new:.4g}"
        for key, old, new in zip(ids, before, after, strict=True)
        if abs(new - old) > 1e-12 * old
    }
    if changes and len(changes) == len(ids) and len(set(changes.values())) == 1:
        return f"lr {changes[ids[0]]}"
    return ", ".join(f"lr/{key} {change}" for key, change in changes.items())
