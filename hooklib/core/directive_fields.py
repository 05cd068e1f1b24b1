"""The parts that a directive's fields are defined with: their meaning, their checks and their merge rules."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from attrs import field, frozen

from hooklib.core import checks
from hooklib.core.errors import DirectiveConflictError
from hooklib.core.events import EVENTS, TrainingEvent

Kind = Literal["rates", "update", "batches", "weights", "run"]
_TAG = re.compile(r"\w[\w .=+-]{0,49}")


def same_value(name: str, first: Any, second: Any) -> Any:
    """The merge rule of a field that can have one value only."""
    if first is not second and first != second:
        raise DirectiveConflictError(f"{name} is set both to {first!r} and to {second!r}.")
    return first


@frozen
class Meaning:
    """All that the library knows about one field of a directive, but for how it is carried out.

    Args:
        kind: What it acts on: the rates, the update in hand, the loop's batches, the weights, or the run as a whole.
        words: What the journal says: a phrase, or a function from the field's value to phrases.
        events: The events at which it is still in time.
        merge: Gives one value from the field's name and two directives' values.
    """

    kind: Kind
    words: str | Callable[[Any], list[str]]
    events: tuple[type[TrainingEvent], ...] = EVENTS
    merge: Callable[[str, Any, Any], Any] = same_value


def means(kind: Kind, words: str | Callable[[Any], list[str]], **more: Any) -> dict[str, Meaning]:
    """The metadata of a field."""
    return {"meaning": Meaning(kind, words, **more)}


# Merge rules


def joined(name: str, first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    return first + second


def smaller(name: str, first: float, second: float) -> float:
    return min(first, second)


def same_scheduler_fields(name: str, first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return _same_fields("the scheduler", first, second)


def same_group_fields(name: str, first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    for update in first:
        for other in second:
            if update == other or "all" in (update, other):
                group = other if update == "all" else update
                _same_fields(f"group {group!r}", first[update], second[other])
    return {group: first.get(group, {}) | second.get(group, {}) for group in first | second}


def _same_fields(owner: str, first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    for name in first.keys() & second.keys():
        same_value(f"{name!r} of {owner}", first[name], second[name])
    return first | second


# The journal's words


def group_words(groups: Mapping[str, Mapping[str, Any]]) -> list[str]:
    return [f"set {name} to {value!r} in group {group}" for group in groups for name, value in groups[group].items()]


def scheduler_words(updates: Mapping[str, Any]) -> list[str]:
    return [f"set the scheduler's {name} to {value!r}" for name, value in updates.items()]


def save_words(tags: Iterable[str | None]) -> list[str]:
    return ["save" if tag is None else f"save {tag!r}" for tag in tags]


def snapshot_words(tags: Iterable[str | None]) -> list[str]:
    return ["snapshot" if tag is None else f"snapshot {tag!r}" for tag in tags]


# Converters


def _immutable(value: Any) -> Any:
    """`value` in a form that cannot change and compares plainly."""
    if isinstance(value, list | tuple):
        return tuple(map(_immutable, value))
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _group_id(group: str | int) -> str:
    if not isinstance(group, str | int) or not str(group).strip():
        raise ValueError(f"A group id is a group's name, its index or 'all', not {group!r}.")
    return str(group)


def as_updates(values: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(values, Mapping | None):
        raise TypeError(f"An update maps field names to values, as in {{'lr': 0.1}}, not {values!r}.")
    for name in values or ():
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"An update needs the name of a field, such as 'lr', not {name!r}.")
        if name in ("params", "group_id"):
            raise ValueError(f"A directive cannot update {name!r}. Change the optimizer's groups directly.")
    return MappingProxyType({name: _immutable(value) for name, value in (values or {}).items()})


def as_group_updates(groups: Mapping[str, Mapping[str, Any]] | None) -> Mapping[str, Mapping[str, Any]]:
    if not isinstance(groups, Mapping | None):
        raise TypeError(f"parameter_group_updates looks like {{'all': {{'lr': 0.1}}}}, not {groups!r}.")
    return MappingProxyType({_group_id(group): as_updates(values) for group, values in (groups or {}).items()})


def as_norm(value: Any) -> float | None:
    return None if value is None else checks.number("gradient_clip_norm", _immutable(value), "[0, inf]")


def as_tags(tags: Iterable[str | None]) -> tuple[str | None, ...]:
    unique = tuple(dict.fromkeys([tags] if isinstance(tags, str) else tags))
    for tag in unique:
        if tag is not None and not (isinstance(tag, str) and _TAG.fullmatch(tag)):
            raise ValueError(
                f"The tag {tag!r} is not a name. Use up to 50 letters, digits, spaces and '_.=+-', "
                "and choose the folder with checkpoint_dir."
            )
    return unique


@frozen
class RateScale:
    """One change of a group's factor."""

    factor: float = field(converter=_immutable)
    group: str = field(default="all", converter=_group_id)
    min_lr: float = field(default=0.0, converter=_immutable)

    def __attrs_post_init__(self) -> None:
        checks.number("scale_lr's factor", self.factor, "(0, inf)")
        checks.number("scale_lr's min_lr", self.min_lr)


def as_scales(scales: Iterable[Any]) -> tuple[RateScale, ...]:
    return tuple(scale if isinstance(scale, RateScale) else RateScale(*scale) for scale in scales)


class BestSave(NamedTuple):
    """A save that is kept while its value is among the `k` best of its tag."""

    tag: str
    value: float
    k: int
    mode: str
    weights: str | None = None  # "live" or "average". By default the average, once the run has validated.


def as_best_saves(saves: Iterable[Any]) -> tuple[BestSave, ...]:
    checked = tuple(BestSave(*save) for save in saves)
    for save in checked:
        checks.number("A saved value", save.value, "(-inf, inf)")
        checks.whole_number("The number of saves to keep", save.k, at_least=1)
        checks.choice("A saved value's mode", save.mode, ("min", "max"))
        checks.choice("A saved value's weights", save.weights or "live", ("live", "average"))
    return checked
