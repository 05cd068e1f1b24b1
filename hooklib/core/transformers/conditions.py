"""Conditions for `when`, and how they combine."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from hooklib.core import checks
from hooklib.core.events import MetricsReported, TrainingEvent
from hooklib.core.hooks import signatures
from hooklib.core.hooks.hook import TrainerHook, Transformer
from hooklib.core.hooks.pipe import Head, Pipe, Question
from hooklib.core.hooks.state import StateTree
from hooklib.core.metric_names import in_split, look_up
from hooklib.core.text.reprs import name_of, show, show_call

Predicate = Callable[[Any], Any]


class Condition(Question, ABC):
    """A predicate that follows a metric. Subclass it, and define `__call__`.

    In `when`, it implies its `trigger`, and gives its reason to a directive that has none.
    With `always_explains`, it also adds it to a directive's own.
    Each `when` works on a `copy.copy` of its own. `metric_key` names the metric in the key of the hook's state.
    Conditions combine with `&`, `|` and `~`, and every part sees every event.

    >>> class Diverged(Condition):
    ...     def __call__(self, event):
    ...         return event.metrics["loss"] > 10
    ...     def explain(self):
    ...         return "the loss is above 10"
    >>> hl.replay([hl.stop() | hl.when(Diverged())], {"loss": [1, 20]}).stop_reason
    'the loss is above 10'
    """

    metric_key: str | None = None
    always_explains = False
    trigger: tuple[type[TrainingEvent], ...] = (MetricsReported,)

    @abstractmethod
    def __call__(self, event: Any) -> bool:
        """Whether it holds at this event."""

    def explain(self) -> str:
        """Why it held at the last call."""
        return ""

    def had_a_value(self, event: Any) -> bool:
        """Whether the last call, which was at `event`, had a new value to judge. If not, `~` does not hold either."""
        row = getattr(event, "row", None)
        if self.metric_key is None or row is None:
            return True
        return bool(look_up(self.metric_key, row) or in_split("val", self.metric_key, row))

    def __and__(self, other: Predicate) -> Condition:
        return Combined(all, [self, other], "&")

    def __rand__(self, other: Predicate) -> Condition:
        return Combined(all, [other, self], "&")

    @overload
    def __or__(self, other: Transformer) -> TrainerHook: ...
    @overload
    def __or__(self, other: Predicate) -> Condition: ...
    def __or__(self, other: Any) -> Any:
        if isinstance(other, Pipe):
            return other(self)
        if isinstance(other, Head):
            raise TypeError(f"{other!r} is no condition. To gate a hook, write hook | when({self!r}).")
        return Combined(any, [self, other], "|")

    def __ror__(self, other: Any) -> Any:
        raise TypeError(
            f"{self!r} is a condition, not a transformer. Write {show(other)} | when({self!r}). "
            "To combine it with a predicate, put the condition first."
        )

    def __invert__(self) -> Condition:
        return Combined(_none, [self], "~")


class Combined(Condition):
    """Several conditions or predicates. Each sees every event, whatever the others say."""

    symbol = ""  # the operator that made it, if one did
    depth = 1

    def __init__(self, combine: Callable[[Iterable[bool]], bool], parts: Iterable[Predicate], symbol: str = "") -> None:
        self.combine = combine
        self.symbol = symbol
        self.name = symbol or f"{combine.__name__}_of"
        self.parts = list(map(own_copy, parts))
        self.depth = 1 + max((part.depth for part in self.parts if isinstance(part, Combined)), default=0)
        checks.depth("This condition", self.depth, "Give all its parts to one any_of or all_of.")
        if not self.parts:
            raise ValueError(f"{self.name} needs at least one condition.")
        for part in self.parts:
            check_predicate(self.name, part)
        metrics = [getattr(part, "metric_key", None) for part in self.parts]
        self.metric_key = ",".join(filter(None, metrics)) or None
        self.always_explains = any(getattr(part, "always_explains", False) for part in self.parts)
        self._held: list[bool] = []
        triggers = [kind for part in self.parts if isinstance(part, Condition) for kind in part.trigger]
        self.trigger = tuple(dict.fromkeys(triggers)) or Condition.trigger

    def __call__(self, event: Any) -> bool:
        self._held = [bool(part(event)) for part in self.parts]
        return self.combine(self._held) and (self.symbol != "~" or self.had_a_value(event))

    def had_a_value(self, event: Any) -> bool:
        """One part is enough if it settles the answer, as a false one does for `&`."""
        known = [not isinstance(part, Condition) or part.had_a_value(event) for part in self.parts]
        answers = [held for held, is_known in zip(self._held, known, strict=True) if is_known]
        return all(known) or (self.combine is not all) in answers

    def explain(self) -> str:
        if self.symbol == "~":
            return f"{show(self.parts[0])} does not hold"
        holding = [part for part, held in zip(self.parts, self._held, strict=True) if held]
        return " and ".join(filter(None, (part.explain() for part in holding if isinstance(part, Condition))))

    def state_dict(self) -> dict[str, Any]:
        return self.tree().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.tree().load_state_dict(state)

    def reset(self) -> None:
        self.tree().reset()

    def tree(self) -> StateTree:
        branches = {str(index): state_holder(part) for index, part in enumerate(self.parts)}
        return StateTree(branches, self.name)

    def __copy__(self) -> Combined:
        return Combined(self.combine, self.parts, self.symbol)

    def __repr__(self) -> str:
        if not self.symbol:
            return show_call(self.name, *self.parts)
        words = [f"({part!r})" if self._binds_tighter_than(part) else show(part) for part in self.parts]
        return f"~{words[0]}" if self.symbol == "~" else f" {self.symbol} ".join(words)

    def _binds_tighter_than(self, part: Predicate) -> bool:
        order = ["|", "&", "~", ""]
        return isinstance(part, Combined) and order.index(part.symbol) < order.index(self.symbol)


def _none(held: Iterable[bool]) -> bool:
    return not any(held)


def negation(condition: Predicate) -> Condition:
    """`~condition`, which configs call "not"."""
    return Combined(_none, [condition], "~")


def own_copy(condition: Predicate) -> Predicate:
    """A condition is copied for each use. A plain predicate is the user's own object, and is shared."""
    return copy.copy(condition) if isinstance(condition, Condition) else condition


def state_holder(condition: Predicate) -> Any:
    """A combination has something to save only if one of its parts has, which its tree knows."""
    return condition.tree() if isinstance(condition, Combined) else condition


def simple_parts(condition: Predicate) -> list[Predicate]:
    """The conditions and predicates that this one is made of, at any depth."""
    if isinstance(condition, Combined):
        return [simple for part in condition.parts for simple in simple_parts(part)]
    return [condition]


def check_predicate(subject: str, condition: Any) -> None:
    if isinstance(condition, type) or signatures.lacks_parentheses(condition):
        raise TypeError(f"{subject} needs a condition. Call it first: {condition.__name__}('val_loss').")
    signatures.expect(condition, 1, subject, "of the event")
    if inspect.iscoroutinefunction(condition) or inspect.isgeneratorfunction(condition):
        raise TypeError(
            f"{name_of(condition)} is never run, so in {subject} it would always hold. Make it a plain function."
        )


def all_of(*conditions: Predicate) -> Condition:
    """Holds when all of these `conditions` or predicates do, at the same row.

    >>> all_of(hl.improved("val_loss"), hl.improved("val_accuracy"))
    all_of(improved('val_loss'), improved('val_accuracy'))
    """
    return Combined(all, conditions)


def any_of(*conditions: Predicate) -> Condition:
    """Holds when any of these `conditions` or predicates does.

    >>> any_of(hl.plateau("val_loss", patience=5), lambda event: event.epoch >= 100)
    any_of(plateau('val_loss', patience=5), <lambda>)
    """
    return Combined(any, conditions)
