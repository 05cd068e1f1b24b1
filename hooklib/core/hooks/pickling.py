"""Pickling by name what pickle cannot find. Users' pickles name `bound` and `undecorated`, so those stay here."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from types import MethodType
from typing import Any


class Deferred:
    """Unpickles and deep-copies as the result of `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.recipe = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe


def public(name: str) -> Deferred:
    """Stands for `hooklib.NAME`, whichever module defines that by then."""
    return Deferred(pkgutil.resolve_name, f"hooklib:{name}")


def portable(function: Any) -> Any:
    """`function`, or a stand-in for it if a decorator has given its name to a hook."""
    if inspect.ismethod(function):
        inner = portable(function.__func__)
        return function if inner is function.__func__ else Deferred(bound, inner, function.__self__)
    if inspect.isfunction(function) and _is_decorated(function):
        return Deferred(undecorated, function.__module__, function.__qualname__)
    return function


def bound(function: Any, instance: Any) -> MethodType:
    return MethodType(function, instance)


def undecorated(module: str, qualname: str) -> Any:
    """The function inside the hook or transformer of this name."""
    found = pkgutil.resolve_name(f"{module}:{qualname}")
    while not inspect.isfunction(found):
        found = found.wrapped if hasattr(found, "wrapped") else found.__wrapped__
    return found


def named_as(value: Any) -> Any:
    """What pickle would find under the name of this function or class, if anything."""
    try:
        return pkgutil.resolve_name(f"{value.__module__}:{value.__qualname__}")
    except (AttributeError, ImportError, ValueError):
        return None  # a local one: pickle will say so, and deepcopy has no need of its name


def _is_decorated(function: Any) -> bool:
    named = named_as(function)
    if named is None or named is function:
        return False
    with suppress(AttributeError):
        return undecorated(function.__module__, function.__qualname__) is function
    return False
