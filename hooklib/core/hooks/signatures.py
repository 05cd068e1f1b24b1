"""How a callable wants to be called."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from attrs import frozen

from hooklib.core.dispatch.handler import Call
from hooklib.core.hooks.pickling import named_as
from hooklib.core.text.reprs import name_of

__tracebackhide__ = True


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


def fits_a_hook(function: Callable[..., Any]) -> bool:
    """Whether it can be called with one event, or with nothing."""
    return accepts_once_bound(function, 1) or accepts_once_bound(function, 0)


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
    return first.kind is first.VAR_POSITIONAL or _is_event(first.name)


def is_method(function: Any) -> bool:
    """Whether this is a function in a class body, which still lacks its `self`, whatever that is called."""
    if not _is_in_a_class(function):
        return False
    if next(iter(inspect.signature(function).parameters), None) == "self":
        return True
    return not accepts(function, 1) and accepts(function, 2) and named_as(function) is not function


def may_be_method_of(function: Any, owner: type) -> bool:
    """Whether the first parameter of a function in this class's body can be its `self`, under another name."""
    if not _is_in_a_class(function) or function.__qualname__.rpartition(".")[0] != owner.__qualname__:
        return False
    return not _is_event(next(iter(inspect.signature(function).parameters), "event"))


def _is_in_a_class(function: Any) -> bool:
    return inspect.isfunction(function) and function.__qualname__.split(".")[-2:-1] not in ([], ["<locals>"])


def _is_event(parameter: str) -> bool:
    return parameter.strip("_") in ("event", "e", "ev", "evt", "")


def lacks_parentheses(value: Any) -> bool:
    """Whether this is one of hooklib's functions, which a user who passes it forgot to call."""
    if not inspect.isfunction(value) or not str(value.__module__).startswith("hooklib."):
        return False
    return getattr(sys.modules[value.__module__], value.__name__, None) is value


def _passes_arguments_on(function: Callable[..., Any]) -> bool:
    code = getattr(function, "__code__", None)
    return code is None or bool(code.co_flags & inspect.CO_VARARGS)


@frozen
class Arguments:
    """They go through the gates in the place of an event."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def fit(self, function: Callable[..., Any]) -> bool:
        try:
            inspect.signature(function).bind(*self.args, **self.kwargs)
        except (TypeError, ValueError):
            return False
        return True


def unpacking(call: Call, function: Callable[..., Any]) -> Call:
    def unpack(event: Any) -> Any:
        return function(*event.args, **event.kwargs) if type(event) is Arguments else call(event)

    return unpack
