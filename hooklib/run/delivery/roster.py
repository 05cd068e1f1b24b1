"""`Roster`: the hooks of one run. Every hook joins through it, whether early or late."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from attrs import evolve

from hooklib.backend.captures import Captures
from hooklib.core.dispatch.calling import route
from hooklib.core.dispatch.handler import Handler
from hooklib.core.dispatch.table import check_order
from hooklib.core.events import MetricsKnown, ModelReady
from hooklib.core.hooks.hook import HookLike, TrainerHook, handlers
from hooklib.core.lineup import Lineup
from hooklib.core.registry import as_registry, follow
from hooklib.run.delivery.claims import Claims
from hooklib.run.delivery.profiling import timed
from hooklib.run.delivery.sender import Sender
from hooklib.run.state.run_state import RunState

__tracebackhide__ = True


class Status(enum.Enum):
    NEW = "checks the hooks that join"
    RUNNING = "also sets them up"
    CLOSED = "has no say over them, until it is claimed again"


class Roster:
    """Joining has four steps: the host's check, the claim with its reset, set-up, and the check of metrics."""

    def __init__(
        self,
        hooks: HookLike,
        sender: Sender,
        state: RunState,
        captures: Captures,
        defaults: Iterable[TrainerHook],
        profile: bool,
    ) -> None:
        self.registry = as_registry(hooks)
        self.status = Status.NEW
        self.claims = Claims()
        self.metrics_are_known = False
        self._sender = sender
        self._state = state
        self._captures = captures
        self._profile = profile
        self._defaults = [handler for hook in defaults for handler in handlers(hook)]
        self._admitted: dict[Handler, Handler] = {}  # each with the handler that runs in its place
        self._unchecked: list[Handler] = []  # whose metrics have yet to be checked
        self._padding: list[Handler] = []
        self._lineup = Lineup(sender.table, self)
        follow(self.registry, self._lineup)

    def claim(self) -> None:
        """Take over the hooks, and reset those that this run has not had. Their state may be loaded after this."""
        self.claims.check()
        if self.status is Status.CLOSED:
            self.status = Status.NEW
        follow(self.registry, self._lineup)
        self._claim(list(self._admitted))

    def open(self) -> None:
        """Set up the claimed hooks."""
        sender = self._sender
        admitted = list(self._admitted.values())
        self._padding = sender.agreement.padding(admitted) if sender.agreement else []
        sender.table.fill(admitted + self._padding)
        self.status = Status.RUNNING
        self._captures.watch(_captured(admitted))
        self._unchecked = []
        sender.open_scope("run")
        sender.send(ModelReady)

    def close(self) -> None:
        self.status = Status.CLOSED
        self._captures.watch(())

    def admit(self, given: list[Handler]) -> None:
        """Route these handlers from now on, or refuse them."""
        if self.status is Status.CLOSED:
            self._sender.table.fill(given)
            return
        names = {handler.name for handler in given}
        defaults = [handler for handler in self._defaults if handler.name not in names]  # a user's own replaces them
        admitted = list(filter(self._sender.host.admits, given + defaults))
        self._captures.find(_captured(admitted))
        if self.status is Status.RUNNING:
            self._claim(admitted)
        earlier = self._admitted
        self._admitted = {handler: earlier.get(handler) or self._as_it_runs(handler) for handler in admitted}
        self._sender.table.fill([*self._admitted.values(), *self._padding])
        self._sender.expect(self._state.metrics.expected)  # with the names of the measures
        if self.status is Status.RUNNING:
            self._captures.watch(_captured(admitted))
            self._set_up_late([self._admitted[handler] for handler in admitted if handler not in earlier])

    def admit_further(self, given: list[Handler]) -> bool:
        """The same for handlers that come after all the others. False if that needs a look at those too."""
        if self.status is Status.CLOSED or {one.name for one in given} & {one.name for one in self._defaults}:
            return False
        admitted = {handler: self._as_it_runs(handler) for handler in given if self._sender.host.admits(handler)}
        if self.status is Status.RUNNING:
            self.claims.take(admitted)
        defaults = {handler: self._admitted.pop(handler) for handler in self._defaults if handler in self._admitted}
        self._admitted.update(admitted | defaults)
        for handler in admitted.values():
            self._sender.table.insert(handler, trailing=len(defaults) + len(self._padding))
        if self.status is Status.RUNNING:
            self._set_up_late(list(admitted.values()))
        return True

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

    def _claim(self, admitted: list[Handler]) -> None:
        check_order(admitted)
        self.claims.take(admitted)

    def _set_up_late(self, latecomers: list[Handler]) -> None:
        self._unchecked += latecomers
        self._sender.enter_contexts("run", route(latecomers, "run"))
        self._sender.inform(ModelReady, route(latecomers, ModelReady))

    def _as_it_runs(self, handler: Handler) -> Handler:
        if self._sender.agreement:
            handler = self._sender.agreement.acting_alike(handler)
        return timed(handler, self._state.history) if self._profile else handler


def _captured(handlers: Iterable[Handler]) -> set[str]:
    return {name for handler in handlers for name in handler.routing.captures}
