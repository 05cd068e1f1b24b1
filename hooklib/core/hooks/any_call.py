"""Calls of a periodic function that bring other arguments than one event."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from attrs import frozen

from hooklib.core.dispatch.gate import Call

__tracebackhide__ = True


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
