"""The routing table: a list of hooks, sorted once into a route for each event."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from weakref import WeakMethod

from hooklib.core.chains import keyed_state
from hooklib.core.dispatch import Handler, Route, route
from hooklib.core.errors import suggest
from hooklib.core.events import EVENTS, TrainingEvent
from hooklib.core.hooks import TrainerHook
from hooklib.core.questions import IN_ORDER, QUESTIONS, title
from hooklib.core.state import Holdings


class Table:
    """`routes` stays the same dict throughout, so a loop may hold on to it.

    A run's table has a `review`: a method, held weakly, that sees the handlers before each change, and may refuse
    or replace them. Such a table works on pipes of its own, so that its gates count apart from every other's.
    """

    def __init__(self, review: Callable[[list[Handler]], list[Handler]] | None = None) -> None:
        self.routes: dict[type, Route] = dict.fromkeys([*EVENTS, *QUESTIONS], ())
        self.handlers: list[Handler] = []
        self._review = WeakMethod(review) if review else None
        self._placed: list[tuple[TrainerHook, list[Handler]]] = []

    def arrange(self, hooks: Iterable[TrainerHook]) -> None:
        """Route these hooks. Those that were here already keep their gates' counts."""
        earlier: dict[int, list[list[Handler]]] = {}
        for hook, handlers in self._placed:
            earlier.setdefault(id(hook), []).append(handlers)
        placed = [(h, earlier[id(h)].pop(0) if earlier.get(id(h)) else self._place(h)) for h in hooks]
        handlers = [handler for _, handlers in placed for handler in handlers]
        if self._review and (review := self._review()):
            handlers = review(handlers)
        if handlers != self.handlers:
            self.routes.update({kind: route(handlers, kind) for kind in self.routes})
        self.handlers, self._placed = handlers, placed

    def route(self, kind: type) -> Route:
        if kind not in self.routes:
            self.routes[kind] = route(self.handlers, kind)
        return self.routes[kind]

    def state(self) -> Holdings:
        return Holdings(keyed_state(handler.hook for handler in self.handlers))

    def listing(self) -> dict[str, Route]:
        """What runs at each event, for people to read."""
        own = [kind for handler in self.handlers for kind in handler.trigger if kind is not TrainingEvent]
        kinds = [kind for kind in dict.fromkeys([*IN_ORDER, *own]) if getattr(kind, "_listed", True)]
        return {title(kind): self.route(kind) for kind in kinds if self.route(kind)}

    def _place(self, hook: TrainerHook) -> list[Handler]:
        return [Handler.of(part) for part in (hook._anew() if self._review else hook)._parts()]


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
    kinds = dict.fromkeys([*EVENTS, *handler.trigger])
    shared = [k for k in kinds if handler.listens_to(k) and any(other.listens_to(k) for other in others)]
    for order in (route(handlers, kind) for kind in shared):
        if any(other in others for other in order[order.index(handler) :]):
            return False
    first = next((h for kind in EVENTS for h in [*others, handler] if h.listens_to(kind)), None)
    return bool(shared) or first is not handler
