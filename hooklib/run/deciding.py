"""Carrying out what the hooks of one event decided."""

from __future__ import annotations

from typing import TYPE_CHECKING

from attrs import evolve

from hooklib.core.directives import actions
from hooklib.core.dispatch import Verdict, merged
from hooklib.core.events import EVENTS, STEP_EVENTS, TrainingEvent
from hooklib.run.host import RATE_ACTIONS

if TYPE_CHECKING:
    from hooklib.run.lifecycle import Lifecycle

__tracebackhide__ = True


def carry_out(run: Lifecycle, verdicts: list[Verdict], kind: type[TrainingEvent]) -> None:
    """Check all, then change the rates, note what the loop must do, and write the journal."""
    asked = set()
    for handler, directive in verdicts:
        run.orders.check(handler.name, directive)
        for action in actions(directive):
            run.host.check(handler.name, action, kind)
            asked.add(action)
    together = merged(verdicts)
    effects = [""] * len(verdicts)
    if together and run.optimizers.first and not asked.isdisjoint(RATE_ACTIONS):
        try:
            effects = run.optimizers.apply(together, [verdict.directive for verdict in verdicts])
        except Exception as error:
            names = [v.handler.name for v in verdicts if not set(actions(v.directive)).isdisjoint(RATE_ACTIONS)]
            error.add_note(f"in the directive of {' and '.join(names)}, which changed nothing")
            raise
        run.access = evolve(run.access, scheduler=run.optimizers.first.scheduler)
    position = run.position
    attempt = position.attempts if kind in STEP_EVENTS or kind not in EVENTS else None
    for (handler, directive), effect in zip(verdicts, effects, strict=True):
        run.orders.take(handler.name, directive)
        if directive.reason or actions(directive):
            run.journal.record(position.epoch, position.step, handler.name, directive, effect, attempt)
    if "stop_after_step" in asked and not run.stopped:
        reasons = [d.reason or f"stopped by {handler.name}" for handler, d in verdicts if d.stop_after_step]
        run.history.stop_reason = "; ".join(dict.fromkeys(reasons))
