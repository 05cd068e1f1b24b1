"""The `|` operator, which hooks and schedules share, and the stages of a hook's pipe."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Self, TypeVar

from attrs import evolve, frozen

from hooklib.core.dispatch.handler import Handler
from hooklib.core.hooks import pickling
from hooklib.core.hooks.signatures import lacks_parentheses
from hooklib.core.text.reprs import name_of, show, show_call

T = TypeVar("T")
P = TypeVar("P", bound="Pipe[Any]")


class Head:
    """What stands on the left of a pipe, and so never on its right: a hook or a schedule."""


class Question:
    """What goes into `when`, and so never on the right of a hook's pipe: a condition."""


class Pipe(ABC, Generic[T]):
    """A reusable transformer: stages that are applied from left to right."""

    def __init__(self, *stages: Any) -> None:
        self._stages = stages

    @abstractmethod
    def __call__(self, target: Any, /) -> T:
        """`target` through all the stages."""

    @staticmethod
    @abstractmethod
    def _stage(function: Callable[[Any], Any]) -> Any:
        """A user's function from callable to callable, as a stage."""

    def __ror__(self, target: Any) -> T:
        return self(target)

    def __or__(self, other: Callable[[Any], Any]) -> Self:
        return type(self)(*self._stages, *as_pipe(type(self), other)._stages)

    def __repr__(self) -> str:
        return " | ".join(map(repr, self._stages))


def as_pipe(kind: type[P], transformer: Callable[[Any], Any]) -> P:
    """What stands on the right of a `|`, as a pipe of this kind."""
    if isinstance(transformer, kind):
        return transformer
    if isinstance(transformer, Pipe):
        raise TypeError(f"{transformer!r} does not fit here: hooks and schedules each have their own.")
    if isinstance(transformer, Question):
        raise TypeError(f"{transformer!r} is a condition, not a transformer. Write hook | when({transformer!r}).")
    if not callable(transformer) or isinstance(transformer, Head):
        raise TypeError(
            f"The right of a pipe must be a transformer, not {show(transformer)}. "
            "To use several hooks, put them in a list or a chain(...)."
        )
    if lacks_parentheses(transformer):
        raise TypeError(f"{show(transformer)} needs its parentheses: write {show(transformer)}(...).")
    return kind(kind._stage(transformer))


@frozen(eq=False, repr=False, slots=False)
class Stage:
    """One step of a hook's pipe.

    Args:
        name: The public transformer that made it. With `args` and `kwargs`, that is all that a pickle holds.
        apply: Gives the handler as this stage changes it, and then any handlers that the stage brings along.
        reaches_all: Whether it also applies to the handlers that gates do not reach.
        hook_class: The class of a pipe that ends in this stage, if it has one of its own.
        counts_calls: Whether it also serves a function that is called with arguments of its own.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    apply: Callable[[Handler], list[Handler]]
    reaches_all: bool = False
    hook_class: type | None = None
    counts_calls: bool = False

    def __repr__(self) -> str:
        if self.name == "transformer":
            return name_of(self.args[0])
        return show_call(self.name, *self.args, **self.kwargs)

    def recipe(self) -> pickling.Deferred:
        """What unpickles as a transformer of this one stage."""
        call = functools.partial(operator.call, **self.kwargs)
        return pickling.Deferred(call, pickling.public(self.name), *map(pickling.portable, self.args))


def through(stages: Iterable[Stage], handlers: list[Handler]) -> list[Handler]:
    """The handlers as these stages leave them."""
    for stage in stages:
        source = repr(stage)
        changed = []
        brought = []
        for handler in handlers:
            if handler.gated or stage.reaches_all:
                handler, *more = stage.apply(handler)
                handler = evolve(handler, source=(*handler.source, source))
                brought += ungated(more)
            changed.append(handler)
        handlers = changed + brought
    return handlers


def ungated(handlers: Iterable[Handler]) -> list[Handler]:
    return [evolve(handler, gated=False) for handler in handlers]
