"""The `|` operator, which hooks and schedules share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import toolz

from hooklib.core.source import is_ours, show

T = TypeVar("T")


class Head:
    """What stands on the left of a pipe, and so never on its right: a hook or a schedule."""


class Pipe(ABC, Generic[T]):
    """A reusable transformer: stages that are applied from left to right."""

    def __init__(self, *stages: Callable[[T], T]) -> None:
        self._stages = stages

    @staticmethod
    @abstractmethod
    def _start(target: Any) -> T:
        """What the first stage is given."""

    @staticmethod
    @abstractmethod
    def _stage(function: Callable[[Any], Any]) -> Callable[[T], T]:
        """A user's function from callable to callable, as a stage."""

    @classmethod
    def _of(cls, transformer: Callable[[Any], Any]) -> Self:
        if isinstance(transformer, cls):
            return transformer
        if isinstance(transformer, Pipe):
            raise TypeError(f"{transformer!r} does not fit here: hooks and schedules each have their own.")
        if not callable(transformer) or isinstance(transformer, Head):
            raise TypeError(
                f"The right of a pipe must be a transformer, not {show(transformer)}. "
                "To use several hooks, put them in a list or a chain(...)."
            )
        if is_ours(transformer):
            raise TypeError(f"{show(transformer)} needs its parentheses: write {show(transformer)}(...).")
        return cls(cls._stage(transformer))

    def __call__(self, target: Any, /) -> T:
        result: T = toolz.pipe(self._start(target), *self._stages)
        return result

    def __ror__(self, target: Any) -> T:
        return self(target)

    def __or__(self, other: Callable[[Any], Any]) -> Self:
        return type(self)(*self._stages, *self._of(other)._stages)

    def __repr__(self) -> str:
        return " | ".join(map(repr, self._stages))
