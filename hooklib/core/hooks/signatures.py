"""How a callable wants to be called."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from hooklib.core.text.reprs import name_of


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether `count` positional arguments will do. True where Python cannot tell."""
    try:
        inspect.signature(function, follow_wrapped=_passes_arguments_on(function)).bind(*range(count))
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def accepts_once_bound(function: Callable[..., Any], count: int) -> bool:
    """The same, for a function that may be a method which has yet to get its `self`."""
    return accepts(function, count + 1 if is_method(function) else count)


def returns_none(function: Callable[..., Any]) -> bool:
    """Whether it is annotated `-> None`."""
    return getattr(function, "__annotations__", {}).get("return", ...) in (None, "None")


def expect(function: Any, count: int, subject: str, form: str) -> None:
    """Refuse what cannot be called as `form`."""
    if not callable(function) or not accepts(function, count):
        raise TypeError(f"{subject} needs a function {form}, which {name_of(function)} is not.")


def wants_event(function: Callable[..., Any]) -> bool:
    """Whether to pass the event. `gc.collect` and `scheduler.step` could take it, but must not get it."""
    if is_method(function):
        return accepts_once_bound(function, 1)
    if not accepts(function, 0):
        return True
    if not accepts(function, 1):
        return False
    try:
        first = next(iter(inspect.signature(function).parameters.values()))
    except (ValueError, StopIteration):
        return True
    return first.kind is first.VAR_POSITIONAL or first.name.strip("_") in ("event", "e", "ev", "evt", "")


def is_method(function: Any) -> bool:
    """Whether this is a function in a class body, which still lacks its `self`."""
    if not inspect.isfunction(function) or function.__qualname__.split(".")[-2:-1] in ([], ["<locals>"]):
        return False
    return next(iter(inspect.signature(function).parameters), None) == "self"


def lacks_parentheses(value: Any) -> bool:
    """Whether this is one of hooklib's functions, which a user who passes it forgot to call."""
    if not inspect.isfunction(value) or not str(value.__module__).startswith("hooklib."):
        return False
    return getattr(sys.modules[value.__module__], value.__name__, None) is value


def _passes_arguments_on(function: Callable[..., Any]) -> bool:
    code = getattr(function, "__code__", None)
    return code is None or bool(code.co_flags & inspect.CO_VARARGS)
