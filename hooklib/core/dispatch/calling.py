"""The hot path: calling the handlers of one event, and collecting what they decide."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import combinations
from types import AsyncGeneratorType, CoroutineType, FunctionType, GeneratorType
from typing import Any, NamedTuple

from hooklib.core.directives import TrainingDirective, merge
from hooklib.core.dispatch.handler import Handler, Role, held_open, title
from hooklib.core.errors import DirectiveConflictError
from hooklib.core.events import ScopeOpening, TrainingEvent, brought_up_to_date

Route = tuple[Handler, ...]
Failures = list[tuple[Handler, Any]]  # a handler that raised, and the event as it was given it
_NEVER_RUN = {GeneratorType: "generator", CoroutineType: "coroutine", AsyncGeneratorType: "generator"}
_SUSPECT_RESULTS = {FunctionType, type, *_NEVER_RUN}
__tracebackhide__ = True


class HookDirective(NamedTuple):
    """A directive, and who gave it."""

    handler: Handler
    directive: TrainingDirective


def route(handlers: Iterable[Handler], kind: type | Role) -> Route:
    """The handlers that an object of this type goes to, or that have this role, in running order."""
    listening = [handler for handler in handlers if handler.listens_to(kind)]
    ranked = _ranked_as(kind)
    order = sorted(listening, key=lambda handler: _place_of(handler, kind))
    last = [handler for handler in order if handler.routing.priority(ranked) == math.inf]
    return tuple(_with_followers_after(last, order))


def _place_of(handler: Handler, kind: type | Role) -> tuple[bool, float]:
    """Lower runs first."""
    return not handler.routing.measures, handler.routing.priority(_ranked_as(kind))


def _ranked_as(kind: type | Role) -> type:
    return kind if isinstance(kind, type) and issubclass(kind, TrainingEvent) else TrainingEvent


def _with_followers_after(last: list[Handler], order: list[Handler]) -> list[Handler]:
    """No priority comes after an infinite one, so a hook that `runs_after` such a hook is moved to the end."""
    followers = [handler for handler in order if handler.routing.runs_after]
    for _ in followers:  # as often as a chain of them can be long
        names = {handler.name for handler in last}
        last = [handler for handler in followers if names.intersection(handler.routing.runs_after) - {handler.name}]
        order = [handler for handler in order if handler not in last] + last
    return order


def dispatch(route: Route, event: Any, directives: list[HookDirective], failures: Failures | None = None) -> Any:
    """Call each handler, add its directives to `directives`, and return the event as they left it."""
    try:
        for handler in route:
            call = handler.call  # quicker than calling it as a method
            result = call(event)
            if result is not None:
                event = _absorb(result, handler, event, directives)
    except BaseException as error:
        if failures is not None:
            failures.append((handler, event))
        if isinstance(error, Exception):
            blame(error, handler, event)
        raise
    return event


def collect(route: Route, event: TrainingEvent) -> list[tuple[Handler, Any]]:
    """The context or the step wrapper of each handler whose gates are open."""
    collected = []
    try:
        for handler in route:
            result = handler.call(event)
            if result is not None:
                collected.append((handler, result))
    except Exception as error:
        blame(error, handler, event)
        raise
    return collected


def make_final_calls(handler: Handler, epoch: int, directives: list[HookDirective]) -> None:
    """Make up for the call that one of the handler's gates held back in `epoch`.

    The event goes through the whole pipe, so that a `catch` still catches. The gates that it had reached
    are held open, and do not see it twice.
    """
    gates = [] if handler.routing.measures else handler.every_gate()  # no row is left for its value
    for index, gate in enumerate(gates):
        event = gate.missed
        if event is None or event.epoch != epoch:
            continue
        with held_open(gates[: index + 1]):
            dispatch((handler,), event, directives)
        gate.missed = None


def merged(directives: Sequence[HookDirective]) -> TrainingDirective | None:
    """One directive for all, or a conflict that names both hooks."""
    if len(directives) < 2:
        return directives[0].directive if directives else None
    try:
        return merge(*(decided.directive for decided in directives))
    except DirectiveConflictError:
        for first, second in combinations(directives, 2):
            try:
                merge(first.directive, second.directive)
            except DirectiveConflictError as conflict:
                raise DirectiveConflictError(
                    f"{first.handler.name} and {second.handler.name} conflict: {conflict} "
                    "Gate one of them, so that they never act together."
                ) from None
        raise


def call_as_one(handlers: Iterable[Handler], event: Any) -> Any:
    """What several handlers give when they are called as one hook, outside a registry."""
    directives: list[HookDirective] = []
    changed = dispatch(route(handlers, type(event)), event, directives)
    directive = merged(directives)
    if changed is event:
        return directive
    return changed if directive is None else [changed, directive]


def blame(error: Exception, handler: Handler, event: Any) -> None:
    error.add_note(f"in the hook {handler.name}{whereabouts(event)}")


def whereabouts(event: Any) -> str:
    if not isinstance(event, TrainingEvent):
        return ""
    place = title(event.scope if isinstance(event, ScopeOpening) else type(event))
    return f" at {place} (epoch {event.epoch}, step {event.step})"


def _absorb(result: Any, handler: Handler, event: Any, directives: list[HookDirective]) -> Any:
    if isinstance(result, TrainingDirective):
        directives.append(HookDirective(handler, result))
    elif type(result) is type(event) and isinstance(event, TrainingEvent):
        return brought_up_to_date(result, event)
    elif isinstance(result, list | tuple):
        for item in result:
            event = _absorb(item, handler, event, directives)
    elif type(result) in _SUSPECT_RESULTS:
        _refuse_a_slip(result, handler)
    return event


def _refuse_a_slip(result: Any, handler: Handler) -> None:
    """Other results are ignored, but these show that the hook does not do what its author meant."""
    if type(result) in _NEVER_RUN:
        problem = (
            f"is a {_NEVER_RUN[type(result)]}, which is never run. Write it with def and return, not async or yield."
        )
    elif result.__module__ == TrainingDirective.__module__:
        problem = f"returned {result.__name__} without calling it. Return {result.__name__}(...)."
    else:
        return
    if isinstance(result, CoroutineType):
        result.close()  # or Python warns of it again
    raise TypeError(f"{handler.name} {problem}")
