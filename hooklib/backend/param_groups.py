"""Updates to an optimizer's groups and a scheduler's state: checked first, then made all or nothing."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

from hooklib.core import checks
from hooklib.core.directives import TrainingDirective
from hooklib.core.errors import DirectiveConflictError, suggest

Group = dict[str, Any]
_NOT_NEGATIVE = ("lr", "weight_decay", "momentum", "eps")


def group_id(group: Group, index: int) -> str:
    """A group's `group_id`, else its `name`, else its index."""
    return str(next((group[key] for key in ("group_id", "name") if group.get(key) is not None), index))


def select(ids: list[str], wanted: str) -> list[int]:
    """The positions in `ids` that `wanted` names: one id, `all`, or `NAME/all` for one of several optimizers."""
    prefix = wanted.removesuffix("all") if wanted == "all" or wanted.endswith("/all") else None
    found = [i for i, id in enumerate(ids) if id == wanted or (prefix is not None and id.startswith(prefix))]
    if not found:
        raise ValueError(f"There is no parameter group {wanted!r}. {suggest(wanted, [*ids, 'all'])}")
    return found


def write(group: Group, name: str, value: Any) -> None:
    """Set a field. A tensor stays the same tensor, since a compiled or captured step holds on to it."""
    if hasattr(group[name], "fill_") and checks.is_number(value):
        group[name].fill_(value)
    else:
        group[name] = value


def plan(groups: list[Group], ids: list[str], updates: Mapping[str, Mapping[str, Any]]) -> list[Group]:
    """For each group, the checked values that `updates` gives it. A group's own update beats one for all."""
    planned: list[Group] = [{} for _ in groups]
    for wanted in sorted(updates, key=lambda wanted: (wanted != "all", wanted in ids)):
        for index in select(ids, wanted):
            known = {name: value for name, value in groups[index].items() if name != "params"}
            for name, value in updates[wanted].items():
                if wanted.endswith("/all") and updates.get(ids[index], {}).get(name, value) != value:
                    raise DirectiveConflictError(f"{name!r} is set both for {wanted!r} and {ids[index]!r}.")
                planned[index][name] = _checked(f"group {ids[index]!r}", known, name, value)
    return planned


def update_scheduler(scheduler: Any, updates: Mapping[str, Any]) -> None:
    """Load changed state into a torch scheduler, and put the old state back if its loader raises."""
    if not hasattr(scheduler, "load_state_dict"):
        raise ValueError(
            "scheduler_state_updates needs a torch scheduler. Pass one, or replace a pure schedule "
            "with TrainingDirective(schedule=...)."
        )
    before = copy.deepcopy(scheduler.state_dict())
    changes = {name: _checked("the scheduler", before, name, value) for name, value in updates.items()}
    attributes = dict(vars(scheduler))
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", [])
    entries = [dict(group) for group in groups]
    try:
        scheduler.load_state_dict(copy.deepcopy(before) | changes)
    except BaseException as error:
        try:
            scheduler.load_state_dict(before)
        except Exception:
            error.add_note("The loader refused the old state too, so its attributes were put back directly.")
        for target, old in [(vars(scheduler), attributes), *zip(groups, entries, strict=True)]:
            target.clear()
            target.update(old)
        raise


def apply_training_directive(optimizer: Any, directive: TrainingDirective, scheduler: Any = None) -> None:
    """Apply a directive's group and scheduler updates, all or nothing. Its other fields need a run.

    Args:
        optimizer: The optimizer whose groups get the `parameter_group_updates`.
        directive: The directive.
        scheduler: The torch scheduler that gets the `scheduler_state_updates`, if there are any.

    >>> optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
    >>> directive = TrainingDirective(parameter_group_updates={"all": {"momentum": 0.9}})
    >>> apply_training_directive(optimizer, directive)
    >>> optimizer.param_groups[0]["momentum"]
    0.9
    """
    groups = optimizer.param_groups
    ids = [group_id(group, index) for index, group in enumerate(groups)]
    planned = plan(groups, ids, directive.parameter_group_updates)
    if directive.scheduler_state_updates:
        update_scheduler(scheduler, directive.scheduler_state_updates)
    for group, values in zip(groups, planned, strict=True):
        for name, value in values.items():
            write(group, name, value)


def _checked(owner: str, known: Mapping[str, Any], name: str, value: Any) -> Any:
    """`value` as the field should hold it."""
    if name not in known:
        raise ValueError(f"There is no field {name!r} in {owner}. {suggest(name, known)}")
    label = f"{name!r} of {owner}"
    current = known[name]
    if name in _NOT_NEGATIVE and not isinstance(current, list | tuple):
        checks.number(label, value)
        return value
    if current is not None and _kind(value) != _kind(current):
        raise TypeError(f"{label} holds {_kind(current)}, {current!r}, so it cannot be set to {value!r}.")
    if name == "betas":
        if len(value) != len(current):
            raise ValueError(f"{label} takes {len(current)} numbers, not {value!r}.")
        return tuple(checks.number(f"Each of {label}", beta, "[0, 1)") for beta in value)
    if not _finite(value):
        raise ValueError(f"{label} must be finite, not {value!r}.")
    return list(value) if isinstance(current, list) else value


def _kind(value: Any) -> str:
    if hasattr(value, "fill_"):
        return "a float" if value.is_floating_point() else "an int"
    kinds = {bool: "a bool", int: "an int", float: "a float", tuple: "a tuple", list: "a tuple"}
    return next((words for kind, words in kinds.items() if isinstance(value, kind)), f"a {type(value).__name__}")


def _finite(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_finite, value))
    return not checks.is_number(value) or math.isfinite(value)


def options_of(group: Group) -> dict[str, Any]:
    """Those that are plain values, but for the rate and what a scheduler sets."""
    cycled = ("momentum", "betas") if "base_momentum" in group else ()
    rates = ("lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", *cycled)
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in group.items()}
    return {name: value for name, value in options.items() if name not in (*rates, "params") and _is_plain(value)}


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else type(value) in (bool, int, float, str)
