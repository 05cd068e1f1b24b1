"""Gates: transformers that decide whether a hook is called."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from attrs import evolve

from hooklib.core import arity, checks
from hooklib.core.composition import Transformer, stage
from hooklib.core.directives import TrainingDirective
from hooklib.core.events import MetricsReported, TrainingEvent
from hooklib.core.hooks import TrainerHook, bound_handlers
from hooklib.core.layers import Layer
from hooklib.core.source import given, is_ours, show_call
from hooklib.core.state import Holders, Memory

__tracebackhide__ = True


class Gate(Layer):
    _passes: int = 0
    _forced = False  # held open for the final call of a stopped run

    def __call__(self, event: Any = None, /) -> Any:
        if self._forced or self._opens(event):
            self._passes += 1
            return self._next(event)
        return None

    @abstractmethod
    def _opens(self, event: Any) -> bool: ...

    def _may_open(self, event: TrainingEvent) -> bool:
        """False if the counters alone keep the gate shut, which they then do on every rank."""
        return True


def may_open(hook: TrainerHook, event: TrainingEvent) -> bool:
    """False if the counters alone keep `hook` from being called."""
    for layer in hook._layers():
        if isinstance(layer, Gate):
            if not layer._may_open(event):
                return False
        elif isinstance(layer, Layer) and layer._passes is not None:
            break  # a user's transformer may act whatever the gates inside it say
    return True


class Condition(ABC):
    """A predicate that follows a metric. Each `when` works on a copy of its own."""

    metric_key: str | None = None

    @abstractmethod
    def __call__(self, event: Any) -> bool: ...

    @abstractmethod
    def explain(self) -> str:
        """Why it held at the last call."""


class _When(Gate):
    def __init__(self, wrapped: TrainerHook, condition: Callable[[Any], Any]) -> None:
        super().__init__(wrapped)
        self.condition = condition
        if isinstance(condition, Condition):
            self.condition = copy.copy(condition)
            metric = self._routing.metric or condition.metric_key
            self._route(evolve(self._routing.implying(MetricsReported), metric=metric))

    def _opens(self, event: Any) -> bool:
        return bool(self.condition(event))

    def __call__(self, event: Any = None, /) -> Any:
        result = super().__call__(event)
        if isinstance(result, TrainingDirective) and not result.reason and isinstance(self.condition, Condition):
            return evolve(result, reason=self.condition.explain() or None)
        return result

    def _held(self) -> Holders:
        return {"when": self.condition} if hasattr(self.condition, "state_dict") else {}

    def _companions(self) -> list[TrainerHook]:
        return [*super()._companions(), *bound_handlers(self.condition, self.base_hook_name).values()]


class _Window(Gate):
    """Open on one side of an epoch or a step."""

    def __init__(self, wrapped: TrainerHook, limits: dict[str, int], beyond: bool) -> None:
        super().__init__(wrapped)
        self.limits, self.beyond = limits, beyond

    def _opens(self, event: Any) -> bool:
        if not isinstance(event, TrainingEvent):
            raise TypeError(f"{self._source} reads an event's counters, so it cannot be called with {event!r}.")
        return all((getattr(event, unit) > limit) == self.beyond for unit, limit in self.limits.items())

    _may_open = _opens


class _Once(Gate):
    def __init__(self, wrapped: TrainerHook) -> None:
        super().__init__(wrapped)
        self._memory = Memory()
        layers: Iterable[Any] = self._layers()
        counting = [layer for layer in layers if getattr(layer, "_passes", None) is not None]
        self._innermost = counting[-1]  # whatever it lets through reaches the wrapped function

    def _opens(self, event: Any) -> bool:
        return not self._memory

    def __call__(self, event: Any = None, /) -> Any:
        before = self._innermost._passes
        result = None if self._memory else super().__call__(event)
        if self._innermost._passes != before:
            self._memory["done"] = True
        return result

    def _held(self) -> Holders:
        return {"once": self._memory}


def when(condition: Callable[[Any], Any]) -> Transformer:
    """Call the hook when a predicate of the event, or a metric condition, holds.

    >>> shout = print | when(lambda word: word.isupper())
    >>> shout("quiet"), shout("LOUD")
    LOUD
    (None, None)
    """
    check_predicate("when", condition)
    return stage(show_call("when", condition), _When, condition=condition)


def check_predicate(subject: str, condition: Any) -> None:
    if isinstance(condition, type) or is_ours(condition):
        raise TypeError(f"{subject} needs a condition. Call it first: {condition.__name__}('val_loss').")
    arity.expect(condition, 1, subject, "of the event")


def after(*, epoch: int | None = None, step: int | None = None) -> Transformer:
    """Call the hook only once the epoch or step is greater than this.

    >>> hl.replay([hl.stop() | after(epoch=2)], {"loss": [4, 3, 2, 1]})["epoch"]
    [1, 2, 3]
    """
    return _window("after", given(epoch=epoch, step=step), beyond=True)


def until(*, epoch: int | None = None, step: int | None = None) -> Transformer:
    """Call the hook only up to this epoch or step, inclusive.

    >>> hl.replay([hl.scale_lr(0.5) | until(epoch=2)], {"loss": [4, 3, 2, 1]})["lr"]
    [1.0, 0.5, 0.25, 0.25]
    """
    return _window("until", given(epoch=epoch, step=step), beyond=False)


def _window(name: str, limits: dict[str, int], beyond: bool) -> Transformer:
    if not limits:
        raise TypeError(f"{name} needs an epoch or a step, as in {name}(epoch=3).")
    limits = {unit: checks.whole(f"{name}'s {unit}", limit) for unit, limit in limits.items()}
    return stage(show_call(name, **limits), _Window, limits=limits, beyond=beyond)


def once() -> Transformer:
    """Call the hook until the wrapped function has run once, whatever gates lie between.

    >>> first = print | hl.call_every(2) | once()
    >>> for number in range(1, 7):
    ...     first(number)
    2
    """
    return stage("once()", _Once)
