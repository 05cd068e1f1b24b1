"""The routing table: handlers, sorted into a route for each event."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from hooklib.core import events as e
from hooklib.core.dispatch.calling import Route, route
from hooklib.core.dispatch.handler import Handler, Need, Role, title
from hooklib.core.errors import suggest

_ROLE_BEFORE: dict[type, Role] = {
    e.ModelReady: "run",
    e.EpochStarted: "epoch",
    e.BatchPrepared: "batch",
    e.ForwardCompleted: "wrap_step",
    e.ValidationCompleted: "validation",
}
_IN_ORDER = [need for kind in e.EVENTS for need in (_ROLE_BEFORE.get(kind), kind) if need]


class Routes(dict[type | Role, Route]):
    """By event type or role, the handlers in running order. A route is sorted when it is first asked for."""

    _given: Iterable[Handler] = ()

    def fill(self, handlers: Iterable[Handler]) -> None:
        """Route these from now on. They are not gone through until a route is needed."""
        self._given = handlers
        self.clear()
        for name in ("handlers", "row_measures", "measured_names", "before_updates"):
            vars(self).pop(name, None)

    def __missing__(self, kind: type | Role) -> Route:
        found = route(self.handlers, kind)
        if kind is e.MetricsReported:
            found = tuple(handler for handler in found if not handler.routing.measures)
        self[kind] = found
        return found

    @cached_property
    def handlers(self) -> list[Handler]:
        return list(self._given)

    @cached_property
    def row_measures(self) -> Route:
        """The measures that run while a row is built, and are not on its event's route."""
        return tuple(handler for handler in route(self.handlers, e.MetricsReported) if handler.routing.measures)

    @cached_property
    def measured_names(self) -> tuple[str, ...]:
        return tuple(name for handler in self.handlers for name in handler.routing.measures)

    @cached_property
    def before_updates(self) -> bool:
        """Whether any hook listens between the backward pass and the optimizer's step."""
        return bool(self[e.GradientsUnscaled] or self[e.GradientsClipped] or self[e.OptimizerStepStarting])

    def listing(self) -> dict[str, Route]:
        """What runs at each moment of training, for people to read."""
        unlisted = (e.TrainingEvent, *e.SET_UP_EVENTS)
        needed = [need for handler in self.handlers for need in handler.needs if need not in unlisted]
        routes = {title(need): route(self.handlers, need) for need in dict.fromkeys([*_IN_ORDER, *needed])}
        return {name: handlers for name, handlers in routes.items() if handlers}


def check_order(handlers: list[Handler]) -> None:
    """Refuse an order that breaks a `runs_after`."""
    for handler in handlers:
        for name in handler.routing.runs_after:
            others = [other for other in handlers if other.name == name and other is not handler]
            if not others:
                hint = suggest(name, dict.fromkeys(other.name for other in handlers), "Hooks")
                raise ValueError(f"{handler.name} runs after {name!r}, which is not among the hooks. {hint}")
            if not _follows(handler, others, handlers):
                raise ValueError(
                    f"{handler.name} must run after {name}, but would run before it. "
                    f"Put it later in the list, give it a higher priority(...), or a later trigger."
                )


def _follows(handler: Handler, others: list[Handler], handlers: list[Handler]) -> bool:
    """Whether it comes after the others at each event that they share. If they share none, its first event decides."""
    needs: list[Need] = [*e.EVENTS, *handler.needs]
    shared = [need for need in needs if handler.listens_to(need) and any(other.listens_to(need) for other in others)]
    for need in shared:
        order = route(handlers, need)
        if any(later in others for later in order[order.index(handler) :]):
            return False
    first = next(
        (candidate for kind in e.EVENTS for candidate in [*others, handler] if candidate.listens_to(kind)), None
    )
    return bool(shared) or first is not handler
