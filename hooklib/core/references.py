"""Pickling a function whose name a decorator has given to a hook."""

from __future__ import annotations

import functools
import importlib
import inspect
from types import MethodType
from typing import Any


def portable(function: Any) -> Any:
    """`function`, or a stand-in that unpickles and deep-copies as it."""
    if inspect.ismethod(function) and (inner := portable(function.__func__)) is not function.__func__:
        return _Call(_bind, inner, function.__self__)
    if inspect.isfunction(function):
        place = function.__module__, function.__qualname__
        try:
            if _lookup(*place) is not function and _undecorated(*place) is function:
                return _Call(_undecorated, *place)
        except (AttributeError, ImportError, TypeError):
            pass  # a local function: pickle will say so, and deepcopy has no need of its name
    return function


class _Call:
    def __init__(self, function: Any, *args: Any) -> None:
        self.recipe = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe


def _bind(function: Any, instance: Any) -> MethodType:
    return MethodType(function, instance)


def _lookup(module: str, qualname: str) -> Any:
    return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))


def _undecorated(module: str, qualname: str) -> Any:
    found = _lookup(module, qualname)
    while not inspect.isfunction(found):
        found = found.wrapped if hasattr(found, "wrapped") else found.__wrapped__
    return found
