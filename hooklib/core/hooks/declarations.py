"""What a user's object says about itself as a hook, whether or not it has the base class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hooklib.core import checks
from hooklib.core.directives import ACTIONS
from hooklib.core.dispatch.handler import Trigger
from hooklib.core.events import TrainingEvent


def trigger_of(wrapped: Any) -> Trigger:
    """Its `trigger`, if that holds event classes. Otherwise the attribute means something else."""
    kinds = as_tuple(getattr(wrapped, "trigger", ()))
    return kinds if _are_events(kinds) else ()


def decides_of(wrapped: Any) -> tuple[str, ...] | None:
    """Its `decides`, if that holds fields of a directive."""
    fields = as_tuple(getattr(wrapped, "decides", None))
    return fields if all(isinstance(name, str) and name in ACTIONS for name in fields) else None


def priorities(n: float | Mapping[type[TrainingEvent], float]) -> tuple[tuple[type[TrainingEvent], float], ...]:
    """A priority for all events, or one by event, as pairs."""
    by_event = dict(n) if isinstance(n, Mapping) else {TrainingEvent: n}
    check_events("priority", tuple(by_event))
    return tuple((kind, checks.number("A priority", value, "[-inf, inf]")) for kind, value in by_event.items())


def check_events(subject: str, kinds: tuple[Any, ...]) -> None:
    if not kinds or not _are_events(kinds):
        raise TypeError(f"{subject} takes event classes, such as hooklib.EpochStarted, not {kinds!r}.")


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Several values, or one that lacks its comma."""
    return tuple(value) if isinstance(value, tuple | list | set | frozenset) else (value,)


def _are_events(kinds: tuple[Any, ...]) -> bool:
    return all(isinstance(kind, type) and issubclass(kind, TrainingEvent) for kind in kinds)
