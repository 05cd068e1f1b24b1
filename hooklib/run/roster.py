"""`RunHooks`: the hooks of one run. Every hook joins through it, whether early or late."""

from __future__ import annotations

import enum
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from attrs import evolve

from hooklib.backend.models import Captures
from hooklib.core.dispatch.calling import route
from hooklib.core.dispatch.handler import Handler
from hooklib.core.dispatch.table import check_order
from hooklib.core.events import SET_UP_EVENTS, MetricsKnown, ModelReady
from hooklib.core.hooks.handlers import handlers
from hooklib.core.hooks.hook import HookLike, TrainerHook, with_fresh_gates
from hooklib.core.hooks.state import reset, shared_state
from hooklib.core.registry import Entry, as_registry, subscribe
from hooklib.run.history.history import History, Timing
from hooklib.run.sender import Sender
from hooklib.run.state import Pending, RunState

_OWNERS: WeakValueDictionary[int, HookOwners] = WeakValueDictionary()
__tracebackhide__ = True


class Status(enum.Enum):
    NEW = "checks the hooks that join"
    RUNNING = "also sets them up"
    CLOSED = "has no say over them, until it is claimed again"


class RunHooks:
    """Joining has four steps: the host's check, the claim with its reset, set-up, and the check of metrics."""

    def __init__(
        self,
        hooks: HookLike,
        sender: Sender,
        state: RunState,
        captures: Captures,
        profile: bool,
    ) -> None:
        self.registry = as_registry(hooks)
        self.status = Status.NEW
        self.owners = HookOwners(state.pending)
        self.metrics_are_known = False
        self._sender = sender
        self._state = state
        self._captures = captures
        self._profile = profile
        self._defaults: list[Handler] = []
        self._given: WeakKeyDictionary[Entry, list[Handler]] = WeakKeyDictionary()  # with gates of this run's own
        self._admitted: dict[Handler, Handler | None] = {}  # each with the handler that runs in its place, if any does
        self._listed = 0  # how many entries the registry had
        self._followed: set[str] = set()  # the names of the hooks that others run after
        self._unchecked: list[Handler] = []  # whose metrics have yet to be checked
        self._padding: list[Handler] = []
        subscribe(self.registry, self, self._given)

    def set_defaults(self, hooks: Iterable[TrainerHook]) -> None:
        """From the next claim on, these run too, unless the user has a hook of the same name."""
        self._defaults = [handler for hook in hooks for handler in handlers(hook)]

    def claim(self) -> None:
        """Take over the hooks, and reset those that this run has not had. Their state may be loaded after this."""
        self.owners.check()
        if self.status is Status.CLOSED:
            self.status = Status.NEW
        subscribe(self.registry, self, self._given)  # the host may be another by now
        self._check_together()
        self.owners.take(self._sender.wants.handlers)

    def open(self) -> None:
        """Set up the claimed hooks."""
        sender = self._sender
        admitted = [handler for handler in sender.wants.handlers if handler not in self._padding]
        self._padding[:] = sender.agreement.padding(admitted) if sender.agreement else []
        sender.wants.fill(admitted + self._padding)
        self.status = Status.RUNNING
        self._captures.watch(_captured(admitted))
        self._unchecked = []
        sender.open_scope("run")
        sender.send(ModelReady)

    def close(self) -> None:
        self.status = Status.CLOSED
        self._captures.watch(())

    def follow(self, entries: Sequence[Entry], new: Sequence[Entry]) -> None:
        """Admit the `new` hooks or refuse them, and route all `entries` from now on."""
        latecomers = self._admit(new)
        self._state.pending.stir()
        self._sender.wants.fill(_in_order(entries, self._given, self._defaults, self._admitted, self._padding))
        has_only_grown = len(entries) == self._listed + len(new)
        self._listed = len(entries)
        if not has_only_grown:
            self._forget_those_that_left()
        if self.status is not Status.RUNNING:
            return
        if not has_only_grown or any(map(self._concerns_others, latecomers)):
            self._check_together()
        self.owners.take(latecomers)
        self._unchecked += latecomers
        self._sender.enter_contexts("run", route(latecomers, "run"))
        self._sender.inform(ModelReady, route(latecomers, ModelReady))

    def check_metrics(self) -> None:
        """All metrics are known by name now, so a hook that watches another raises."""
        sender = self._sender
        sender.expect(evolve(self._state.metrics.expected, awaits_validation=False))
        sender.inform(MetricsKnown, sender.wants[MetricsKnown])
        self.metrics_are_known = True
        self._unchecked = []

    def check_metrics_of_latecomers(self) -> None:
        """They wait for a row, since a hook may join together with its metric."""
        if self._unchecked and self.metrics_are_known:
            waiting = [handler for handler in self._sender.wants[MetricsKnown] if handler in self._unchecked]
            self._sender.inform(MetricsKnown, tuple(waiting))
            self._unchecked = []

    def _admit(self, entries: Sequence[Entry]) -> list[Handler]:
        """Put their handlers to the host. Returns those that will run, and have not so far."""
        for entry in entries:
            if entry not in self._given:
                self._given[entry] = handlers(with_fresh_gates(entry.hook))
        given = [handler for entry in entries for handler in self._given[entry]]
        if self.status is Status.CLOSED:
            self._admitted |= {handler: self._admitted.get(handler) or self._as_it_runs(handler) for handler in given}
            return []
        earlier = {handler: self._admitted.get(handler) for handler in given + self._defaults}
        admitted = list(filter(self._sender.admits, earlier))
        self._captures.find(_captured(admitted))
        running = {handler: earlier[handler] or self._as_it_runs(handler) for handler in admitted}
        self._admitted |= dict.fromkeys(earlier) | running
        return [running[handler] for handler in admitted if not earlier[handler]]

    def _forget_those_that_left(self) -> None:
        """A refused removal is undone, so an entry that is still held elsewhere keeps its handlers."""
        present = {handler for given in [*self._given.values(), self._defaults] for handler in given}
        for handler in self._admitted.keys() - present:
            del self._admitted[handler]

    def _concerns_others(self, handler: Handler) -> bool:
        routing = handler.routing
        return bool(routing.runs_after or routing.captures or routing.measures) or handler.name in self._followed

    def _check_together(self) -> None:
        """What takes a look at the whole list."""
        routed = self._sender.wants.handlers
        check_order(routed)
        self._followed = {name for handler in routed for name in handler.routing.runs_after}
        self._sender.expect(self._state.metrics.expected)  # with the names of the measures
        if self.status is Status.RUNNING:
            self._captures.watch(_captured(routed))

    def _as_it_runs(self, handler: Handler) -> Handler:
        if self._sender.agreement:
            handler = self._sender.agreement.acting_alike(handler)
        return timed(handler, self._state.history) if self._profile else handler


def _in_order(
    entries: Sequence[Entry],
    given: Mapping[Entry, list[Handler]],
    defaults: list[Handler],
    admitted: Mapping[Handler, Handler | None],
    padding: list[Handler],
) -> Iterator[Handler]:
    """The handlers to route. A user's hook replaces a default of the same name."""
    users = [handler for entry in entries for handler in given.get(entry, ())]
    names = {handler.name for handler in users}
    wanted = users + [handler for handler in defaults if handler.name not in names]
    yield from filter(None, map(admitted.get, wanted))
    yield from padding


def _captured(handlers: Iterable[Handler]) -> set[str]:
    return {name for handler in handlers for name in handler.routing.captures}


class HookOwners:
    """A user's object with state serves one run at a time."""

    def __init__(self, pending: Pending) -> None:
        self._pending = pending
        self.lost: str | None = None  # the name of a hook that a newer run has taken
        self._held: dict[int, tuple[Any, str]] = {}  # keeps the objects alive, and so their ids their own

    def take(self, handlers: Iterable[Handler]) -> None:
        """Take over and reset the objects that this run does not hold yet."""
        for handler in handlers:
            for shared in shared_state(handler):
                if id(shared) in self._held:
                    continue
                if earlier := _OWNERS.get(id(shared)):
                    earlier.give_up(shared)
                _OWNERS[id(shared)] = self
                self._held[id(shared)] = (shared, handler.name)
                reset(shared)

    def give_up(self, shared: Any) -> None:
        _, self.lost = self._held[id(shared)]
        self._pending.stir()

    def check(self) -> None:
        if self.lost:
            raise ValueError(
                f"A newer run has taken over {self.lost}, which holds state, so this run cannot go on. "
                "Give each run hooks of its own, for example with copy.deepcopy(hooks)."
            )


def timed(handler: Handler, history: History) -> Handler:
    """The same handler, adding its calls and seconds to `history.timings` under its name."""
    if any(need in SET_UP_EVENTS for need in handler.needs):
        return handler

    def call(event: Any) -> Any:
        start = time.perf_counter()
        try:
            return handler.call(event)
        finally:
            timing = history.timings.setdefault(handler.name, Timing())
            timing.calls += 1
            timing.seconds += time.perf_counter() - start

    return evolve(handler, call=call)
