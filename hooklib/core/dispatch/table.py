"""The routing table: handlers, sorted once into a route for each event."""

from __future__ import annotations

import bisect
from typing import get_args

from hooklib.core import events as e
from hooklib.core.dispatch.calling import Route, place_of, route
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


class Table:
    """`routes` and `contexts` stay the same dicts throughout, so a loop may hold on to them."""

    def __init__(self) -> None:
        self.handlers: list[Handler] = []
        self.routes: dict[type, Route] = dict.fromkeys([*e.EVENTS, *e.BY_NAME_ONLY], ())
        self.contexts: dict[e.Scope, Route] = dict.fromkeys(get_args(e.Scope), ())
        self._has_followers = False
        self.step_wrappers: Route = ()
        self.row_measures: Route = ()  # which run while a row is built, and are not on its event's route
        self.measured_names: tuple[str, ...] = ()

    def fill(self, handlers: list[Handler]) -> None:
        if handlers == self.handlers:
            return
        self.handlers = list(handlers)
        self._has_followers = any(handler.routing.runs_after for handler in handlers)
        self.routes.update({kind: route(handlers, kind) for kind in self.routes})
        self.contexts.update({scope: route(handlers, scope) for scope in self.contexts})
        self.step_wrappers = route(handlers, "wrap_step")
        on_rows = self.routes[e.MetricsReported]
        self.row_measures = tuple(handler for handler in on_rows if handler.routing.measures)
        self.routes[e.MetricsReported] = tuple(handler for handler in on_rows if not handler.routing.measures)
        self.measured_names = tuple(name for handler in handlers for name in handler.routing.measures)

    def can_insert(self, handler: Handler) -> bool:
        """Whether it can join without a look at all the others."""
        routing = handler.routing
        return not (self._has_followers or routing.runs_after or routing.role or routing.measures or routing.captures)

    def insert(self, handler: Handler, trailing: int = 0) -> None:
        """As if `fill` had been given it before the last `trailing` handlers."""
        place = len(self.handlers) - trailing
        last = self.handlers[place:]
        self.handlers.insert(place, handler)
        for kind, own in self.routes.items():
            if handler.listens_to(kind):
                self.routes[kind] = _with(handler, own, kind, last)

    def route(self, kind: type) -> Route:
        """The route of any type, which `routes` has from then on."""
        if kind not in self.routes:
            self.routes[kind] = route(self.handlers, kind)
        return self.routes[kind]

    def listing(self) -> dict[str, Route]:
        """What runs at each moment of training, for people to read."""
        unlisted = (e.TrainingEvent, *e.SET_UP_EVENTS)
        needed = [need for handler in self.handlers for need in handler.needs if need not in unlisted]
        routes = {title(need): route(self.handlers, need) for need in dict.fromkeys([*_IN_ORDER, *needed])}
        return {name: handlers for name, handlers in routes.items() if handlers}


def _with(handler: Handler, others: Route, kind: type, last: list[Handler]) -> Route:
    index = bisect.bisect(others, (place_of(handler, kind), False), key=lambda one: (place_of(one, kind), one in last))
    return (*others[:index], handler, *others[index:])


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
    first = next((one for kind in e.EVENTS for one in [*others, handler] if one.listens_to(kind)), None)
    return bool(shared) or first is not handler
