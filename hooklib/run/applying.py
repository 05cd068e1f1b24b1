"""Carrying out what the hooks of one event decided."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hooklib.core import events as e
from hooklib.core.directives import ACTIONS, TrainingDirective, actions
from hooklib.core.dispatch.calling import HookDirective, Route, merged
from hooklib.core.dispatch.table import Routes
from hooklib.core.events import EVENTS, STEP_EVENTS, RunResumed, TrainingEvent
from hooklib.core.hooks.state import gate_states, load_gate_states
from hooklib.core.text.reprs import show_call
from hooklib.run.host import Host, check_action, only_journals
from hooklib.run.optimizers import Optimizers
from hooklib.run.state import RunState
from hooklib.schedules import stored

_ENDS_THE_FIT = {"save_tags", "save_best", "stop_after_step"}
__tracebackhide__ = True


def apply(
    directives: list[HookDirective], kind: type[TrainingEvent], state: RunState, optimizers: Optimizers, host: Host
) -> None:
    """Check all, then change the rates, note what the loop must do, and write the journal."""
    for handler, directive in directives:
        state.pending.check(handler.name, directive)
        for action in actions(directive):
            check_action(host, handler.name, action, kind, optimizers)
    returns = [_where_to(handler.name, directive, state, host) for handler, directive in directives]
    effects = [
        ", ".join(filter(None, both)) for both in zip(returns, _change_rates(directives, optimizers), strict=True)
    ]
    position = state.position
    inside_step = kind in STEP_EVENTS or kind not in EVENTS
    attempt = position.attempts if inside_step else None
    for (handler, directive), effect in zip(directives, effects, strict=True):
        state.pending.take(handler.name, directive)
        if directive.reason or actions(directive):
            state.journal.record(position.epoch, position.step, handler.name, directive, effect, attempt)
    stops = [decided for decided in directives if decided.directive.stop_after_step]
    reasons = [directive.reason or f"stopped by {handler.name}" for handler, directive in stops]
    if reasons:
        state.stop("; ".join(dict.fromkeys(reasons)))


def can_rebuild_a_schedule(routes: Routes) -> bool:
    """Whether a hook may bring back, at `RunResumed`, a schedule that is code. Averages listen for other reasons."""
    averages = {handler.name for handler in routes.handlers if handler.routing.rolls_back}
    return any(handler.name not in averages for handler in routes[RunResumed])


def check_can_be_saved(hook: str, directive: TrainingDirective, routes: Routes) -> None:
    """For a run with a folder."""
    if directive.schedule is None or "type" in stored.dump(directive.schedule) or can_rebuild_a_schedule(routes):
        return
    raise ValueError(
        f"{hook} replaces the schedule by code, which no checkpoint can hold. Build it from hooklib.schedules, "
        "or return it from a subclass of ChangeSchedulerOnPlateauCallback, which a resumed run asks again."
    )


def _where_to(hook: str, directive: TrainingDirective, state: RunState, host: Host) -> str:
    """The journal's words for its rollback, if it has one."""
    for tag in directive.rollback_tags:
        if tag in state.snapshot_steps:
            return f"roll back to step {state.snapshot_steps[tag]}"
        if only_journals(host):
            return "roll back"
        taken = show_call("snapshot", *filter(None, [tag]))
        raise ValueError(f"{hook} asks for a rollback, but no {taken} has been taken. Add {taken} | on(ModelReady).")
    return ""


def _change_rates(directives: list[HookDirective], optimizers: Optimizers) -> list[str]:
    """For each decided, what it did to the rates. A conflict between any two raises first."""
    together = merged(directives)
    if together is None or not _concerns_rates(together):
        return [""] * len(directives)
    try:
        return optimizers.apply(together, [decided.directive for decided in directives])
    except Exception as error:
        names = [handler.name for handler, directive in directives if _concerns_rates(directive)]
        error.add_note(f"in the directive of {' and '.join(names)}, which changed nothing")
        raise


def _concerns_rates(directive: TrainingDirective) -> bool:
    return any(ACTIONS[action].kind == "rates" for action in actions(directive))


class Repeats:
    """Some events come twice for one batch or epoch. What hooks decide there counts once."""

    def __init__(self) -> None:
        self._batch = 0
        self._given: list[tuple[type, str, TrainingDirective]] = []  # in the passes over that batch
        self._held_back: set[str] = set()  # the names of the hooks, at an epoch that is cut short

    def due(self, event: e.TrainingEvent, directives: list[HookDirective]) -> list[HookDirective]:
        """Those of the directives that are to be carried out now."""
        if isinstance(event, e.EpochCompleted) and event.cut_short:
            return self._before_the_true_end(directives)
        if isinstance(event, e.ForwardCompleted | e.LossComputed) and event.access.host == "Trainer":
            return self._new_in_this_batch(event, directives)
        return directives

    def forget(self) -> None:
        self._given = []

    @contextmanager
    def cutting_short(self, route: Route) -> Iterator[None]:
        """Gates do not count this end, since the true one may follow. `once` does, if the hook has acted."""
        before = {handler: gate_states([handler]) for handler in route}
        self._held_back = set()
        yield
        for handler, states in before.items():
            if handler.name in self._held_back or not any("once" in gate.state for gate in handler.gates):
                load_gate_states([handler], states)

    def _before_the_true_end(self, directives: list[HookDirective]) -> list[HookDirective]:
        """No update follows in this `fit`, and a later one gets the rest at the epoch's true end."""
        due = []
        for handler, directive in directives:
            now = {name: getattr(directive, name) for name in _ENDS_THE_FIT.intersection(actions(directive))}
            if len(now) == len(actions(directive)):
                due.append(HookDirective(handler, directive))
                continue
            self._held_back.add(handler.name)
            if now:
                due.append(HookDirective(handler, TrainingDirective(**now, reason=directive.reason)))
        return due

    def _new_in_this_batch(self, event: e.TrainingEvent, directives: list[HookDirective]) -> list[HookDirective]:
        assert event.identity
        if event.identity.global_batch_step != self._batch:
            self._batch = event.identity.global_batch_step
            self._given = []
        new = [pair for pair in directives if (type(event), pair.handler.name, pair.directive) not in self._given]
        self._given += [(type(event), handler.name, directive) for handler, directive in new]
        return new
