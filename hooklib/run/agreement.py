"""Agreeing between ranks on what the hooks decided."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from attrs import evolve

from hooklib.backend.ranks import Ranks
from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch.calling import Failures, HookDirective, Route, dispatch
from hooklib.core.dispatch.handler import Handler, Routing, UserGate, held_open
from hooklib.core.events import EVENTS, TrainingEvent
from hooklib.run.history.journal import dump_directive, load_directive
from hooklib.schedules.stored import Unstored

_Entry = tuple[str, int, dict[str, Any]]  # a hook's name, which of that name it is, and its directive as data


class Agreement:
    """Dispatches on every rank, then gives all ranks the same directives, or the same error."""

    def __init__(self, ranks: Ranks, clock: Callable[[], float]) -> None:
        self.anyone_measures = False
        self._ranks = ranks
        self._own_clock = clock
        self._seconds = 0.0
        self._common: set[tuple[str, ...]] = set()  # the sources of the hooks that all ranks have

    def clock(self) -> float:
        """Rank 0's seconds at the last agreement."""
        return self._seconds

    def padding(self, handlers: list[Handler]) -> list[Handler]:
        """If the ranks have different hooks, an idle one that makes all of them meet at the same events."""
        local = [(handler.source, list(filter(handler.listens_to, EVENTS))) for handler in handlers]
        measures = any(handler.routing.measures for handler in handlers)
        everyone, measuring = zip(*self._ranks.gather((local, measures)), strict=True)
        self.anyone_measures = any(measuring)
        self._common = set.intersection(*({source for source, _ in other} for other in everyone))
        if all(other == local for other in everyone):
            return []
        changing = [handler for handler in handlers if handler.routing.changes_weights]
        for names in self._ranks.gather([handler.name for handler in changing if handler.source not in self._common]):
            if names:
                raise ValueError(f"{names[0]} changes weights, but not all ranks have it. Give it to all.")
        kinds = {kind for other in everyone for _, listened in other for kind in listened}
        return [_idle("padding", Routing(trigger=tuple(kinds)))]

    def acting_alike(self, handler: Handler) -> Handler:
        """A hook that changes the weights or the passes runs on all ranks if its gates let it run on one."""
        if handler.routing.changes_weights and handler.routing.rank_zero_only:
            raise ValueError(
                f"{handler.name} changes the weights, so under rank_zero_only() the ranks would drift apart. "
                "Take rank_zero_only() off it."
            )
        if not _must_act_alike(handler):
            return handler
        innermost = handler.gates[0]

        def call(event: Any) -> Any:
            if not self._meets_for(handler, event):
                return handler.call(event)
            passes = innermost.passes
            try:
                result = handler.call(event)
            finally:
                ran = innermost.passes != passes
                differs = all(self._ranks.maximum(ran, not ran))
            if differs and any(isinstance(gate, UserGate) for gate in handler.gates):
                raise ValueError(f"A transformer let {handler.name} run on some ranks only. Gate it with when(...).")
            with held_open(handler.gates):
                return handler.call(event) if differs and not ran else result

        return evolve(handler, call=call)

    def dispatch(self, route: Route, event: Any, directives: list[HookDirective], failures: Failures) -> Any:
        if not any(_may_decide(handler, event) for handler in route):
            event = dispatch(route, event, directives, failures)
            if directives:
                raise ValueError(
                    f"{directives[0].handler.name} returned a directive, but is declared only to watch, so the ranks "
                    "cannot agree on it. Remove its `-> None` or its `decides = ()`."
                )
            return event
        failure = None
        try:
            event = dispatch(route, event, directives, failures)
        except Exception as error:
            failure = error
            for handler in route[route.index(failures[-1][0]) + 1 :]:
                if self._meets_for(handler, event):
                    self._ranks.maximum(False, False)  # the others wait there
        self.agree(route, directives, failure)
        return event

    def agree(self, route: Route, directives: list[HookDirective], failure: Exception | None = None) -> None:
        """Replace `directives` by those of all ranks. One hook's equal directives count once."""
        now = self._own_clock() if self._ranks.rank == 0 else 0.0
        news, self._seconds = self._ranks.maximum(bool(directives or failure), now)
        if not news:
            return

        def own() -> list[_Entry]:
            if failure:
                raise failure
            return [_entry(route, decided) for decided in directives]

        agreed: dict[tuple[str, int, str, int], dict[str, Any]] = {}
        for entries in self._ranks.on_each(own):
            seen: Counter[tuple[str, int, str]] = Counter()
            for name, ordinal, data in entries:
                key = (name, ordinal, repr(data | {"reason": None}))
                seen[key] += 1
                agreed.setdefault((*key, seen[key]), data)
        local = [decided.directive for decided in directives]
        directives[:] = [HookDirective(_idle(key[0], Routing()), _revived(data, local)) for key, data in agreed.items()]

    def _meets_for(self, handler: Handler, event: TrainingEvent) -> bool:
        return _must_act_alike(handler) and handler.source in self._common and handler.may_run(event)


def _must_act_alike(handler: Handler) -> bool:
    routing = handler.routing
    matters = routing.changes_weights or (routing.role == "wrap_step" and not routing.rank_zero_only)
    return matters and any(gate.runs_users_code for gate in handler.gates)


def _idle(name: str, routing: Routing) -> Handler:
    return Handler(name=name, call=lambda event: None, routing=routing, source=(name,))


def _entry(route: Route, decided: HookDirective) -> _Entry:
    name = decided.handler.name
    namesakes = [handler for handler in route if handler.name == name]
    return name, namesakes.index(decided.handler), dump_directive(decided.directive)


def _may_decide(handler: Handler, event: TrainingEvent) -> bool:
    """Whether the ranks must meet for this hook. Every rank gets the same answer."""
    needs_clock = any(gate.needs_clock for gate in handler.every_gate())  # which comes with each agreement
    return (handler.routing.decides != () or needs_clock) and handler.may_run(event)


def _revived(data: dict[str, Any], local: list[TrainingDirective]) -> TrainingDirective:
    directive = load_directive(data)
    if not isinstance(directive.schedule, Unstored):
        return directive
    for candidate in local:
        if dump_directive(candidate).get("schedule") == data["schedule"]:
            return evolve(directive, schedule=candidate.schedule)
    raise ValueError(f"The schedule {directive.schedule!r} is code and cannot be sent. Return it on every rank.")
