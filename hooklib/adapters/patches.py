"""Methods of a host's objects that an adapter stands in for, as long as its run lasts."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any]] = []  # each with what the object itself had under that name

    def replace(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        """`function` is given the method, and then its arguments."""
        self._made.append((owner, name, vars(owner).get(name)))
        vars(owner)[name] = functools.partial(function, getattr(owner, name))

    def surround(self, owner: Any, name: str, context: Callable[[], AbstractContextManager[Any]]) -> None:
        self.replace(owner, name, functools.partial(inside, context))

    def undo(self) -> None:
        while self._made:
            owner, name, own = self._made.pop()
            vars(owner).pop(name, None)
            vars(owner).update({name: own} if own else {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Patches, ()


def inside(
    context: Callable[[], AbstractContextManager[Any]], call: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with context():
        return call(*args, **kwargs)


def locals_of(function: str, package: str) -> Mapping[str, Any] | None:
    """Those of the host's function that is calling us. Hosts tell their callbacks less than they know."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == function and frame.f_globals["__name__"].startswith(f"{package}."):
            return frame.f_locals
    return None
