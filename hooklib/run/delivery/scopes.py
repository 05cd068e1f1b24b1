"""The contexts that `around` hooks have open."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from hooklib.core.events import Scope


class Scopes:
    """A stack, so that a host's callbacks can open a scope in one call and close it in another."""

    def __init__(self) -> None:
        self._open: list[tuple[Scope, ExitStack]] = []
        self.ever_opened: set[Scope] = set()

    def __contains__(self, scope: Scope) -> bool:
        return any(opened == scope for opened, _ in self._open)

    def open(self, scope: Scope) -> None:
        self._open.append((scope, ExitStack()))
        self.ever_opened.add(scope)

    def enter(self, scope: Scope, contexts: Iterable[AbstractContextManager[Any]]) -> None:
        """Keep these contexts open as long as the scope is."""
        stack = dict(self._open)[scope]
        for context in contexts:
            stack.enter_context(context)

    def close(self, scope: Scope, error: BaseException | None = None) -> None:
        """Leave the scope, and any inside it. A context sees the error but cannot swallow it."""
        if scope not in self:
            return
        opened, stack = self._open.pop()
        try:
            if error:
                stack.__exit__(type(error), error, error.__traceback__)
            else:
                stack.close()
        finally:
            if opened != scope:
                self.close(scope, error)
