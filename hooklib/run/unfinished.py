"""Events whose delivery an error has cut off, and how the next `fit` finishes it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from attrs import evolve, frozen

from hooklib.core import events as e
from hooklib.core.access import StepIdentity
from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch.calling import Failures, HookDirective, Route
from hooklib.core.dispatch.handler import Handler, held_open

Dispatch = Callable[[Route, Any, list[HookDirective], Failures], Any]
_HAPPEN_AGAIN = (e.ModelReady, e.ForwardCompleted, e.LossComputed)  # with each `fit`, or each pass
__tracebackhide__ = True


@frozen
class _Delivery:
    identity: StepIdentity
    event: Any  # as the hooks had left it. None for one that happens again.
    decided: Mapping[Handler, list[TrainingDirective]]  # by each hook that has had it
    failed: Handler | None


class Unfinished:
    """When such an event is sent again, the hooks that have had it are not called, and what they decided counts.

    The hook that raised is called again.
    """

    def __init__(self, dispatch: Dispatch) -> None:
        self.failures: Failures = []
        self._dispatch = dispatch
        self._deliveries: dict[type, _Delivery] = {}

    def __bool__(self) -> bool:
        return bool(self._deliveries)

    def among(self, *kinds: type) -> type | None:
        return next((kind for kind in kinds if kind in self._deliveries), None)

    def served(self, kind: type) -> list[Handler]:
        return list(self._deliveries[kind].decided)

    def forget(self, kinds: Collection[type] = (*e.EVENTS, e.WeightsNeeded)) -> None:
        self._deliveries = {kind: delivery for kind, delivery in self._deliveries.items() if kind not in kinds}

    def keep(self, event: Any, route: Route, directives: list[HookDirective], error: BaseException) -> None:
        failed, event = self.failures.pop() if self.failures else (None, event)
        served = route[: route.index(failed)] if failed else route
        if failed and isinstance(error, KeyboardInterrupt) and isinstance(event, e.STEP_EVENTS):
            served = (*served, failed)  # the user has had enough of it
            failed = None
        decided = {hook: [directive for handler, directive in directives if handler is hook] for hook in served}
        kept = None if isinstance(event, _HAPPEN_AGAIN) else event
        self._deliveries[type(event)] = _Delivery(event.identity, kept, decided, failed)

    def dispatch(self, route: Route, event: Any, directives: list[HookDirective], failures: Failures) -> Any:
        delivery = self._deliveries.pop(type(event), None)
        if delivery is None or delivery.identity != event.identity:
            return self._dispatch(route, event, directives, failures)
        if delivery.event is not None:
            event = e.brought_up_to_date(evolve(delivery.event, access=event.access), delivery.event)
        originals = {_stand_in(handler, delivery): handler for handler in route}
        try:
            return self._dispatch(tuple(originals), event, directives, failures)
        finally:
            directives[:] = [
                HookDirective(originals.get(handler, handler), directive) for handler, directive in directives
            ]
            failures[:] = [(originals[handler], left) for handler, left in failures]


def _stand_in(handler: Handler, delivery: _Delivery) -> Handler:
    if handler is delivery.failed:
        return tried_again(handler, delivery.identity)
    if handler not in delivery.decided:
        return handler
    directives = delivery.decided[handler]
    if delivery.event is None:
        return evolve(handler, call=lambda event: handler.call(event) or directives)
    return evolve(handler, call=lambda event: directives, gates=())


def tried_again(handler: Handler, identity: StepIdentity) -> Handler:
    """The handler that raised at this moment, for another call there."""
    return evolve(handler, call=functools.partial(_try_again, handler, identity))


def _try_again(handler: Handler, identity: StepIdentity, event: Any) -> Any:
    try:
        with held_open([gate for gate in handler.every_gate() if gate.failed_at is identity]):
            return handler.call(event)
    except Exception as error:
        error.add_note(f"It has raised here before. To go on without it: trainer.hooks.remove({handler.name!r})")
        raise
