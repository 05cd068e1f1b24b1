"""`Sender`: builds events, hands them to the hooks, and has their directives carried out."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MappingProxyType
from typing import Any, TypeVar

from hooklib.backend.ranks import Ranks
from hooklib.core import events as e
from hooklib.core.access import StepIdentity, TrainingAccess
from hooklib.core.dispatch.calling import Route, Verdict, collect, dispatch
from hooklib.core.dispatch.table import Table
from hooklib.core.metric_names import in_split, is_validation, read, set_of
from hooklib.core.metrics import ExpectedMetrics, as_number
from hooklib.run.delivery.agreement import Agreement
from hooklib.run.delivery.applying import apply
from hooklib.run.delivery.host import Host
from hooklib.run.delivery.lapses import ModeWatch
from hooklib.run.delivery.repeats import Repeats
from hooklib.run.delivery.scopes import Scopes
from hooklib.run.delivery.unfinished import Dispatch, Unfinished
from hooklib.run.rates.optimizers import Optimizers
from hooklib.run.state.run_state import RunState

E = TypeVar("E", bound=e.TrainingEvent)
__tracebackhide__ = True


class Sender:
    """`wants[kind]` is empty if no hook listens, and then a loop need not build the event."""

    def __init__(
        self, state: RunState, optimizers: Optimizers, ranks: Ranks, host: Host, access: TrainingAccess
    ) -> None:
        self.table = Table()
        self.wants = self.table.routes
        self.agreement = Agreement(ranks, state.clock) if ranks.size > 1 else None
        self.access = access
        self.mode_watch = ModeWatch(access.model)
        self._state = state
        self._optimizers = optimizers
        self._ranks = ranks
        self._scopes = Scopes()
        self._rows_at_validation: int | None = None  # when the open one began, if it has contexts
        self._dispatch: Dispatch = self.agreement.dispatch if self.agreement else dispatch
        self.unfinished = Unfinished(self._dispatch)
        self.repeats = Repeats()
        self._unannounced: tuple[Mapping[str, float], Mapping[str, float], bool] | None = None  # the last row
        self.use_host(host)
        self.update_access(
            clock=self.agreement.clock if self.agreement else state.clock,
            validating=functools.partial(_validating, weakref.ref(self)),
        )

    def use_host(self, host: Host) -> None:
        self.host = host.limited_by(self._optimizers)

    def update_access(self, **changes: Any) -> None:
        """Give later events these objects, with the metrics and the schedule as they are now."""
        first = self._optimizers.first
        access = object.__new__(TrainingAccess)  # as `evolve` would, which is too slow for every row
        vars(access).update(vars(self.access), metrics=self._state.metrics, scheduler=first and first.scheduler)
        vars(access).update(changes)
        self.access = access

    def identity(self) -> StepIdentity:
        position = self._state.position
        return StepIdentity(
            position.epoch,
            position.batch,
            position.global_batch_step,
            position.step,
            position.accumulation_index,
            position.accumulation_steps,
            self._ranks.rank,
            self._ranks.size,
            position.attempts,
        )

    # Events

    def send(
        self,
        kind: type[E],
        access: TrainingAccess | None = None,
        verdicts: list[Verdict] | None = None,
        /,
        **payload: Any,
    ) -> E:
        """Build an event, call its hooks, carry out their directives, and return it as they left it."""
        verdicts = [] if verdicts is None else verdicts
        model = self.mode_watch.model
        was_training = model.training
        route = self.wants[kind]
        event: E = kind(access or self.access, self.identity(), **payload)
        try:
            event = self._dispatch(route, event, verdicts, self.unfinished.failures)
            if verdicts:
                self.carry_out(self.repeats.due(event, verdicts), kind)
        except BaseException as error:
            self.unfinished.note(event, route, verdicts, error)
            raise
        if was_training and not model.training:
            self.mode_watch.note_switch(kind, route)
        return event

    def emit(self, kind: type[E], payload: Mapping[str, Any]) -> tuple[E, list[Verdict]]:
        """The same for an event of any class, from a loop that also wants to know the directives."""
        verdicts: list[Verdict] = []
        self.table.route(kind)
        return self.send(kind, None, verdicts, **payload), verdicts

    def inform(self, kind: type[E], route: Route) -> E:
        """Send an event of set-up to these handlers. The ranks do not meet for it."""
        verdicts: list[Verdict] = []
        event: E = dispatch(route, kind(self.access, self.identity()), verdicts)
        if verdicts and self.agreement and kind not in e.SET_UP_EVENTS:
            raise ValueError(
                f"{verdicts[0].handler.name} joined a live run and returned a directive at {kind.__name__}, "
                "so the ranks cannot agree on it. Register it before the run starts."
            )
        self.carry_out(verdicts, kind)
        return event

    def carry_out(self, verdicts: list[Verdict], kind: type[e.TrainingEvent]) -> None:
        if verdicts:
            apply(verdicts, kind, self._state, self._optimizers, self.host)
        if any(verdict.directive.schedule for verdict in verdicts):
            self.update_access()

    def pick_up(self) -> None:
        """From now on, sending an event that an error has cut off finishes its delivery."""
        if self.unfinished:
            self._dispatch = self.unfinished.dispatch

    def forget_unfinished(self) -> None:
        self.unfinished.forget()
        self.repeats.forget()
        self._unannounced = None

    # Rows

    def expect(self, expected: ExpectedMetrics) -> None:
        self._state.expect(expected)
        self.update_access()

    def add_row(self, values: Mapping[str, float], mid_epoch: bool) -> None:
        rates = self._optimizers.columns(since_update=self._state.position.epoch_has_update)
        self._state.add_row(values, rates, mid_epoch)
        self.update_access()
        self._unannounced = (values, rates, mid_epoch)
        loop_sends_it = e.ValidationCompleted in self.host.sends
        if self.wants[e.ValidationCompleted] and not loop_sends_it and any(map(is_validation, values)):
            self.send(e.ValidationCompleted, **_losses(values))
        self._announce(values, rates, mid_epoch)

    def finish_row(self) -> None:
        """Send those events of the last row that an error has kept from hooks."""
        if self._unannounced and self.unfinished.among(e.ValidationCompleted):
            self.send(e.ValidationCompleted, **_losses(self._unannounced[0]))
        if self._unannounced:
            self._announce(*self._unannounced)

    def _announce(self, values: Mapping[str, float], rates: Mapping[str, float], mid_epoch: bool) -> None:
        shown: Mapping[str, float] = MappingProxyType(values)
        left = shown
        if self.wants[e.MetricsReported]:
            left = self.send(e.MetricsReported, row=shown, mid_epoch=mid_epoch).row
        self._unannounced = None
        if left is not shown:
            self._state.amend_row({name: as_number(name, value) for name, value in left.items()}, rates)
            self.update_access()

    # Scopes

    def is_open(self, scope: e.Scope) -> bool:
        return scope in self._scopes

    def has_opened(self, scope: e.Scope) -> bool:
        return scope in self._scopes.ever_opened

    def open_scope(self, scope: e.Scope) -> None:
        self._scopes.open(scope)
        self.enter_contexts(scope, self.table.contexts[scope])

    def enter_contexts(self, scope: e.Scope, route: Route) -> None:
        """Add these handlers' contexts to an open scope."""
        if route:
            made = collect(route, e.ScopeOpening(self.access, self.identity(), scope=scope))
            self._scopes.enter(scope, [context for _, context in made])
            if made and scope == "validation":
                self._rows_at_validation = len(self._state.history)

    def close_scope(self, scope: e.Scope, error: BaseException | None = None) -> None:
        self._scopes.close(scope, error)

    def close_validation(self) -> None:
        """Leave a validation whose values are still to be reported. Hooks get a last look at its weights."""
        awaits_its_row = self.is_open("validation") and self._rows_at_validation == len(self._state.history)
        self._rows_at_validation = None
        try:
            if awaits_its_row:
                self.inform(e.WeightsValidated, self.wants[e.WeightsValidated])
        finally:
            self.close_scope("validation")

    @contextmanager
    def validation(self) -> Iterator[None]:
        self._rows_at_validation = None
        try:
            self.open_scope("validation")
            yield
        except BaseException as error:
            self.close_scope("validation", error)
            raise
        self.close_validation()

    @contextmanager
    def scope(self, scope: e.Scope) -> Iterator[None]:
        try:
            self.open_scope(scope)
            yield
        except BaseException as error:
            self.close_scope(scope, error)
            raise
        self.close_scope(scope)


def _validating(reference: weakref.ref[Sender]) -> AbstractContextManager[None]:
    """Held weakly, since the sender holds the access, and a cycle would keep the model alive."""
    sender = reference()
    return nullcontext() if sender is None or sender.is_open("validation") else sender.scope("validation")


def _losses(values: Mapping[str, float]) -> dict[str, Any]:
    """The payload of `ValidationCompleted`, from a row."""
    overall = in_split("val", "loss", values)
    losses = [name for name in values if is_validation(name) and read(name).words[-1:] == ("loss",)]
    by_set = {set_of(name): values[name] for name in losses if read(name).words != ("loss",)}
    if overall:
        return {"total_loss": values[overall], "target_losses": by_set}
    return {"total_loss": sum(by_set.values()) if by_set else None, "target_losses": by_set}
