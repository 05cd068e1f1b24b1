"""Carrying out what the hooks of one event decided."""

from __future__ import annotations

from hooklib.core.directives import ACTIONS, TrainingDirective, actions
from hooklib.core.dispatch.calling import Verdict, merged
from hooklib.core.errors import warn
from hooklib.core.events import EVENTS, STEP_EVENTS, TrainingEvent
from hooklib.core.text.reprs import show_call
from hooklib.run.delivery.host import Host
from hooklib.run.rates.optimizers import Optimizers
from hooklib.run.state.run_state import RunState

__tracebackhide__ = True


def apply(
    verdicts: list[Verdict], kind: type[TrainingEvent], state: RunState, optimizers: Optimizers, host: Host
) -> None:
    """Check all, then change the rates, note what the loop must do, and write the journal."""
    for handler, directive in verdicts:
        state.orders.check(handler.name, directive)
        for action in actions(directive):
            host.check(handler.name, action, kind)
        if host.has_unseen_replicas and _concerns_rates(directive):
            warn(
                f"{handler.name} changes the rate on this rank alone, so the DDP model's replicas may drift apart. "
                "Leave distributed=False out, and have the other ranks call run.report() with no values."
            )
    returns = [_where_to(handler.name, directive, state, host) for handler, directive in verdicts]
    effects = [", ".join(filter(None, both)) for both in zip(returns, _change_rates(verdicts, optimizers), strict=True)]
    position = state.position
    inside_step = kind in STEP_EVENTS or kind not in EVENTS
    attempt = position.attempts if inside_step else None
    for (handler, directive), effect in zip(verdicts, effects, strict=True):
        state.orders.take(handler.name, directive)
        if directive.reason or actions(directive):
            state.journal.record(position.epoch, position.step, handler.name, directive, effect, attempt)
    stops = [verdict for verdict in verdicts if verdict.directive.stop_after_step]
    reasons = [directive.reason or f"stopped by {handler.name}" for handler, directive in stops]
    if reasons:
        state.stop("; ".join(dict.fromkeys(reasons)))


def _where_to(hook: str, directive: TrainingDirective, state: RunState, host: Host) -> str:
    """The journal's words for its rollback, if it has one."""
    for tag in directive.rollback_tags:
        if tag in state.snapshot_steps:
            return f"roll back to step {state.snapshot_steps[tag]}"
        if host.only_journals:
            return "roll back"
        taken = show_call("snapshot", *filter(None, [tag]))
        raise ValueError(f"{hook} asks for a rollback, but no {taken} has been taken. Add {taken} | on(ModelReady).")
    return ""


def _change_rates(verdicts: list[Verdict], optimizers: Optimizers) -> list[str]:
    """For each verdict, what it did to the rates. A conflict between any two raises first."""
    together = merged(verdicts)
    if together is None or not _concerns_rates(together):
        return [""] * len(verdicts)
    try:
        return optimizers.apply(together, [verdict.directive for verdict in verdicts])
    except Exception as error:
        names = [handler.name for handler, directive in verdicts if _concerns_rates(directive)]
        error.add_note(f"in the directive of {' and '.join(names)}, which changed nothing")
        raise


def _concerns_rates(directive: TrainingDirective) -> bool:
    return any(ACTIONS[action].kind == "rates" for action in actions(directive))
