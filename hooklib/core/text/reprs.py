"""Reprs that read like the source that built the object, and docstrings that share their arguments."""

from __future__ import annotations

import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def name_of(value: Any) -> str:
    """The name of a function or class, or else of the value's class."""
    if isinstance(value, functools.partial):
        return name_of(value.func)
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__


def show(value: Any) -> str:
    """A short repr without addresses: functions by name, and large objects by their class."""
    if inspect.isroutine(value) or inspect.isclass(value) or isinstance(value, functools.partial):
        return name_of(value)
    if type(value) is dict:
        return "{" + ", ".join(f"{show(key)}: {show(item)}" for key, item in value.items()) + "}"
    text = repr(value)
    if "\n" in text or " at 0x" in text:
        return f"{type(value).__name__}(...)"
    return text


def show_call(name: str, /, *args: Any, **kwargs: Any) -> str:
    """`name(*args, **kwargs)` as text."""
    words = [*map(show, args), *(f"{key}={show(value)}" for key, value in kwargs.items())]
    return f"{name}({', '.join(words)})"


def printable(text: str, but: str = "") -> str:
    """With escapes for what a terminal would obey or no file can hold, `but` for these characters."""
    return _UNPRINTABLE.sub(lambda match: match[0] if match[0] in but else ascii(match[0])[1:-1], text)


def given(**kwargs: Any) -> dict[str, Any]:
    """The keywords that are not None."""
    return {key: value for key, value in kwargs.items() if value is not None}


def also_takes(arguments: str) -> Callable[[T], T]:
    """A decorator that puts these lines first under `Args:` in a docstring."""
    section = "Args:\n" + textwrap.indent(inspect.cleandoc(arguments), "    ") + "\n"

    def decorate(documented: T) -> T:
        text = inspect.cleandoc(documented.__doc__ or "")
        if "Args:\n" in text:
            documented.__doc__ = text.replace("Args:\n", section, 1)
        else:
            description, prompt, example = text.partition(">>>")
            documented.__doc__ = f"{description.rstrip()}\n\n{section}\n{prompt}{example}"
        return documented

    return decorate
