"""The contexts that `around` hooks have open."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack
from typing import Any


class Scopes:
    """A stack, so that a host's callbacks can open a scope in one call and close it in another."""

    def __init__(self) -> None:
        self._open: list[tuple[type, ExitStack | None]] = []

    def open(self, kind: type, contexts: list[AbstractContextManager[Any]]) -> None:
        if not contexts:
            return self._open.append((kind, None))
        self._open.append((kind, stack := ExitStack()))
        for context in contexts:
            stack.enter_context(context)
        return None

    def is_open(self, kind: type) -> bool:
        return any(opened is kind for opened, _ in self._open)

    def close(self, kind: type, error: BaseException | None = None) -> None:
        """Leave the scope, and any inside it. A context sees the error but cannot swallow it."""
        if not self.is_open(kind):
            return
        opened, stack = self._open.pop()
        try:
            if stack:
                stack.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
        finally:
            if opened is not kind:
                self.close(kind, error)
