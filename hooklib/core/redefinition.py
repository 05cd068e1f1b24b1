"""Telling a notebook cell that is run again from a second hook."""

from __future__ import annotations

import inspect
from types import CodeType, FrameType
from typing import Any

from attrs import frozen

from hooklib.core.hooks.hook import TrainerHook, contents


@frozen(eq=False)
class Registration:
    """One use of `registry.on`."""

    hook: TrainerHook
    origin: Any  # the function or object inside the hook
    definition: str | None  # its name, if a `def` statement gave it that very name
    code: CodeType  # which registered it,
    instruction: int  # and where in that code

    @classmethod
    def of(cls, hook: TrainerHook, caller: FrameType) -> Registration:
        origin = contents(hook)[-1]
        return cls(hook, origin, _definition(origin, caller.f_code), caller.f_code, caller.f_lasti)

    def replaces(self, earlier: Registration) -> bool:
        if self.origin is earlier.origin or (inspect.ismethod(self.origin) and self.origin == earlier.origin):
            return not set(self.hook.trigger).isdisjoint(earlier.hook.trigger) or not self.hook.trigger
        if self.definition:
            return self.definition == earlier.definition
        own_class = type(self.origin)
        earlier_class = type(earlier.origin)
        if own_class is not earlier_class and _path(own_class) == _path(earlier_class):
            return True
        compiled_again = self.code == earlier.code and self.code is not earlier.code
        return compiled_again and self.instruction == earlier.instruction


def _definition(origin: Any, caller: CodeType) -> str | None:
    """None for an object, a lambda, and a closure that some other function has made."""
    if not inspect.isfunction(origin) or origin.__name__ == "<lambda>":
        return None
    code = getattr(inspect.unwrap(origin), "__code__", None)
    is_local = "<locals>" in origin.__qualname__
    return None if is_local and not any(code is constant for constant in caller.co_consts) else _path(origin)


def _path(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"
