"""`Sender`: builds events, hands them to the hooks, and has their directives carried out."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

from attrs import evolve

from hooklib.backend.ranks import Ranks
from hooklib.backend.wrappers import is_module
from hooklib.core import events as e
from hooklib.core.access import ON_ONE_RANK, StepIdentity, TrainingAccess
from hooklib.core.directives import TrainingDirective, actions, merge
from hooklib.core.dispatch.calling import HookDirective, Route, collect, dispatch
from hooklib.core.dispatch.handler import Handler, Need
from hooklib.core.dispatch.table import Routes
from hooklib.core.events import Scope
from hooklib.core.metrics import ExpectedMetrics
from hooklib.run.agreement import Agreement
from hooklib.run.applying import Repeats, apply, check_can_be_saved
from hooklib.run.diagnostics import ModeWatch
from hooklib.run.host import Host, admits, can_send, check_action, limited_by
from hooklib.run.means import Measured
from hooklib.run.optimizers import Optimizers
from hooklib.run.scored import Scored
from hooklib.run.state import RunState
from hooklib.run.unfinished import Dispatch, Unfinished

E = TypeVar("E", bound=e.TrainingEvent)
__tracebackhide__ = True


class Sender:
    """`wants[kind]` is empty if no hook listens, and then a loop need not build the event."""

    def __init__(
        self, state: RunState, optimizers: Optimizers, ranks: Ranks, host: Host, access: TrainingAccess
    ) -> None:
        self.wants = Routes()
        self.agreement = Agreement(ranks, state.clock) if ranks.size > 1 else None
        self.access = access
        self.has_folder = False
        self.mode_watch = ModeWatch(access.model)
        self.scored = Scored(state.position, access.counts_steps)
        self._state = state
        self._optimizers = optimizers
        self._ranks = ranks
        self._scopes = Scopes()
        self._rows_at_validation: int | None = None  # when the open one began, if it has contexts
        self._dispatch: Dispatch = self.agreement.dispatch if self.agreement else dispatch
        self.unfinished = Unfinished(self._dispatch)
        self.repeats = Repeats()
        self._kind: type[e.TrainingEvent] = e.ModelReady  # of the event in hand
        self._directives: list[HookDirective] = []  # that hooks have returned at it
        self.use_host(host)
        self.update_access(
            clock=self.agreement.clock if self.agreement else state.clock,
            validating=functools.partial(_validating, weakref.ref(self)),
            step_clock=state.step_clock,
            gather=functools.partial(_gather, ranks),
            groups=optimizers.select,
            clips_first=host.clips_first,
            host_reports=host.reports,
            record=functools.partial(_record, state.measured, self.scored),
            scored=self.scored,
            check=functools.partial(_check, weakref.ref(self)),
        )

    def use_host(self, host: Host) -> None:
        self.given_host = host
        self.host = limited_by(host, self._optimizers, is_module(self.access.model))

    def admits(self, handler: Handler) -> bool:
        return admits(self.host, handler, self._optimizers)

    def check_hooks_fit(self, optimizers: Optimizers) -> None:
        """Raise for a hook that could not work with these in place of the run's."""
        host = limited_by(self.given_host, optimizers, is_module(self.access.model))
        for handler in self.wants.handlers:
            if handler.name != "padding":
                admits(host, handler, optimizers)

    def can_send(self, need: Need) -> bool:
        return can_send(self.host, need)

    def update_access(self, **changes: Any) -> None:
        """Give later events these objects, with the metrics and the schedule as they are now."""
        first = self._optimizers.first
        access = object.__new__(TrainingAccess)  # as `evolve` would, which is too slow for every row
        vars(access).update(vars(self.access), metrics=self._state.metrics, scheduler=first and first.scheduler)
        vars(access)["phase"] = len(self._state.phases.ended)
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
        directives: list[HookDirective] | None = None,
        /,
        **payload: Any,
    ) -> E:
        """Build an event, call its hooks, carry out their directives, and return it as they left it."""
        self._kind = kind
        self._directives = directives = [] if directives is None else directives
        model = self.mode_watch.model
        was_training = model.training
        route = self.wants[kind]
        event: E = kind(access or self.access, self.identity(), **payload)
        try:
            event = self._dispatch(route, event, directives, self.unfinished.failures)
            if directives:
                self.carry_out(self.repeats.due(event, directives), kind)
        except BaseException as error:
            self.unfinished.keep(event, route, directives, error)
            raise
        if was_training and not model.training:
            self.mode_watch.suspect(kind, route)
            self._state.pending.stir()
        return event

    def emit(self, kind: type[E], payload: Mapping[str, Any]) -> tuple[E, list[HookDirective]]:
        """The same for an event of any class, from a loop that also wants to know the directives."""
        directives: list[HookDirective] = []
        return self.send(kind, None, directives, **payload), directives

    def inform(self, kind: type[E], route: Route, **payload: Any) -> E:
        """Send an event to just these handlers, as for their set-up. The ranks do not meet for it."""
        directives: list[HookDirective] = []
        event: E = dispatch(route, kind(self.access, self.identity(), **payload), directives)
        if directives and self.agreement and kind not in e.SET_UP_EVENTS:
            raise ValueError(
                f"{directives[0].handler.name} joined a live run and returned a directive at {kind.__name__}, "
                "so the ranks cannot agree on it. Register it before the run starts."
            )
        self.carry_out(directives, kind)
        return event

    def carry_out(self, directives: list[HookDirective], kind: type[e.TrainingEvent]) -> None:
        for handler, directive in directives if self.has_folder else ():
            check_can_be_saved(handler.name, directive, self.wants)
        if directives:
            apply(directives, kind, self._state, self._optimizers, self.host)
        if any(decided.directive.schedule for decided in directives):
            self.update_access()

    def check(self, directive: TrainingDirective) -> None:
        for action in actions(directive):
            check_action(self.host, "It", action, self._kind, self._optimizers)
        self._optimizers.check(merge(*(decided.directive for decided in self._directives), directive))

    def pick_up(self) -> None:
        """From now on, sending an event that an error has cut off finishes its delivery."""
        if self.unfinished:
            self._dispatch = self.unfinished.dispatch

    def forget_unfinished(self) -> None:
        self.unfinished.forget()
        self.repeats.forget()

    def expect(self, expected: ExpectedMetrics) -> None:
        self._state.expect(evolve(expected, measured=self.wants.measured_names))
        self.update_access()

    # Scopes

    def is_open(self, scope: e.Scope) -> bool:
        return scope in self._scopes

    def has_opened(self, scope: e.Scope) -> bool:
        return scope in self._scopes.ever_opened

    def mark_as_opened(self, scope: e.Scope) -> None:
        """Before the run was resumed."""
        self._scopes.ever_opened.add(scope)

    def open_scope(self, scope: e.Scope) -> None:
        self._scopes.open(scope)
        if scope == "validation":
            self.scored.is_validating = True
            self._scopes.enter(scope, [self._state.step_clock.paused(self.access.device)])
        self.enter_contexts(scope, self.wants[scope])

    def enter_contexts(self, scope: e.Scope, route: Route) -> None:
        """Add these handlers' contexts to an open scope."""
        if route:
            made = collect(route, e.ScopeOpening(self.access, self.identity(), scope=scope))
            self._scopes.enter(scope, [context for _, context in made])
            if made and scope == "validation":
                self._rows_at_validation = len(self._state.history)

    def close_scope(self, scope: e.Scope, error: BaseException | None = None) -> None:
        try:
            self._scopes.close(scope, error)
        finally:
            self.scored.is_validating = self.is_open("validation")

    def close_validation(self, had_other_weights: bool = False) -> None:
        """Leave a validation whose values are still to be reported. Hooks get a last look at its weights.

        It `had_other_weights` if the loop itself has swapped some in.
        """
        is_special = had_other_weights or self._rows_at_validation == len(self._state.history)
        awaits_its_row = self.is_open("validation") and is_special
        self._rows_at_validation = None
        try:
            if self.is_open("validation"):
                self.scored.end_validation(awaits_its_row, self._copy_as_validated() if awaits_its_row else None)
            if awaits_its_row:
                self.inform(e.WeightsValidated, self.wants[e.WeightsValidated])
        finally:
            self.close_scope("validation")

    def _copy_as_validated(self) -> Any:
        """Only if a hook may keep it. An average needs none, since it is published."""
        routings = [handler.routing for handler in self.wants.handlers]
        may_keep = any(
            "save_best" in (one.decides or ()) or (one.changes_weights and not one.rolls_back) for one in routings
        )
        if not may_keep or self.access.weights is None or self.access.averaged_weights:
            return None
        from hooklib.backend.optimizers import evaluation_weights

        with evaluation_weights(self.access.optimizers):
            return self.access.weights.take()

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


def _record(measured: Measured, scored: Scored, hook: str, values: Mapping[str, Any]) -> None:
    measured.record(hook, values)
    scored.add_measured(values)


def _gather(ranks: Ranks, value: Any) -> list[Any]:
    return [value] if ON_ONE_RANK.get() else ranks.gather(value)


def _check(reference: weakref.ref[Sender], directive: TrainingDirective) -> None:
    if sender := reference():
        sender.check(directive)


def _validating(reference: weakref.ref[Sender]) -> AbstractContextManager[None]:
    """Held weakly, since the sender holds the access, and a cycle would keep the model alive."""
    sender = reference()
    return nullcontext() if sender is None or sender.is_open("validation") else sender.scope("validation")


class Scopes:
    """The contexts that `around` hooks have open. A host may open a scope in one callback, and close it in another."""

    def __init__(self) -> None:
        self._open: list[tuple[Scope, ExitStack]] = []
        self.ever_opened: set[Scope] = set()

    def __contains__(self, scope: Scope) -> bool:
        return any(opened == scope for opened, _ in self._open)

    def open(self, scope: Scope) -> None:
        self._open.append((scope, ExitStack()))
        self.ever_opened.add(scope)

    def enter(self, scope: Scope, contexts: Iterable[AbstractContextManager[Any]]) -> None:
        """Keep these contexts open as long as the scope is."""
        stack = dict(self._open)[scope]
        for context in contexts:
            stack.enter_context(context)

    def close(self, scope: Scope, error: BaseException | None = None) -> None:
        """Leave the scope, and any inside it. A context sees the error but cannot swallow it."""
        if scope not in self:
            return
        opened, stack = self._open.pop()
        try:
            if error:
                stack.__exit__(type(error), error, error.__traceback__)
            else:
                stack.close()
        finally:
            if opened != scope:
                self.close(scope, error)
