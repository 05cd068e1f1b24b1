"""Checks of arguments, so that a bad one fails where it is written."""

from __future__ import annotations

import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Sized
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

from hooklib.core.errors import suggest

T = TypeVar("T")
MAX_DEPTH = 100


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def whole_number(name: str, value: Any, at_least: int = 0) -> int:
    """`value` as an int, if it is a whole number that is large enough."""
    problem = f"{name} must be a whole number of at least {at_least}, not {value!r}."
    if not is_number(value):
        raise TypeError(problem)
    if not isinstance(value, Integral) or int(value) < at_least:
        raise ValueError(problem)
    return int(value)


def number(name: str, value: Any, interval: str = "[0, inf)") -> float:
    """`value` as a float, if it lies in `interval`, which is written as in mathematics."""
    problem = f"{name} must be a number in {interval}, not {value!r}."
    if not is_number(value):
        raise TypeError(problem)
    low, high = map(float, interval[1:-1].split(","))
    on_open_end = (value == low and interval[0] == "(") or (value == high and interval[-1] == ")")
    if math.isnan(value) or on_open_end or not low <= value <= high:
        raise ValueError(problem)
    return float(value)


def choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} cannot be {value!r}. {suggest(value, choices, 'Choose from')}")


def local_path(name: str, value: str | os.PathLike[str]) -> Path:
    """`value` as a path. A URL is refused, also once `Path` has made `s3:/bucket` of it."""
    if scheme := re.match(r"([a-zA-Z][a-zA-Z0-9+.-]+)::?/", os.fspath(value)):
        raise ValueError(
            f"{name} must be a local path, not a URL ({scheme[1]}://...). Write or read a local file, and copy it."
        )
    return Path(value).expanduser()


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}.")


def depth(subject: str, value: int, remedy: str) -> None:
    if value > MAX_DEPTH:
        raise ValueError(f"{subject} is nested more than {MAX_DEPTH} deep. {remedy}")


def listed(subject: str, values: Iterable[T], most: int) -> list[T]:
    """`values` as a list. Those without a length may never end, so only the `most` are taken."""
    if isinstance(values, Sized):
        return list(values)
    taken = list(itertools.islice(values, most + 1))
    if len(taken) > most:
        raise ValueError(f"{subject} has not ended after {most:,} items. If it does end, make a list of it.")
    return taken


def valid(check: Callable[..., object], *limits: object) -> Callable[[Any, Any, Any], None]:
    """One of the checks above as an attrs validator."""

    def validator(instance: Any, attribute: Any, value: Any) -> None:
        check(f"{type(instance).__name__}'s {attribute.alias}", value, *limits)

    return validator


def has_a_model(hook: object, event: Any) -> Any:
    """The event's torch model, which this hook needs."""
    if "torch" not in sys.modules or not isinstance(event.model, sys.modules["torch"].nn.Module):
        where = event.access.host or "this event"
        raise ValueError(f"{hook!r} needs a torch model, and {where} has none: pass model=model.")
    return event.model
