"""How a run ends: the last calls of periodic hooks, and `RunCompleted`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch import Handler, Verdict, dispatch
from hooklib.core.errors import warn
from hooklib.core.events import CompletionReason, EpochCompleted, RunCompleted, TrainingEvent
from hooklib.core.periodic import final_calls
from hooklib.core.questions import EpochScope, RunScope
from hooklib.run import deciding

if TYPE_CHECKING:
    from hooklib.run.lifecycle import Lifecycle

__tracebackhide__ = True


def make_final_calls(run: Lifecycle) -> None:
    """Call the periodic hooks that sat out the epoch of a stop. Of what they decide, only a save counts."""
    verdicts: list[Verdict] = []

    def call(handler: Handler, event: TrainingEvent) -> None:
        dispatch((handler,), event, verdicts)

    handlers = tuple(sorted(run.table.handlers, key=lambda handler: handler.routing.priority(EpochCompleted)))
    for handler in handlers:
        final_calls(handler.hook, run.position.epoch, functools.partial(call, handler))
    saves = [Verdict(handler, TrainingDirective(save_tags=d.save_tags)) for handler, d in verdicts if d.save_tags]
    if run.agreement:
        run.agreement.agree(handlers, saves)
    if saves:
        deciding.carry_out(run, saves, EpochCompleted)


def complete(run: Lifecycle, reason: CompletionReason | None, error: BaseException | None) -> None:
    """Every hook gets to clean up, even if another raises, and then the contexts unwind."""
    if reason is None and error is not None:
        reason = "failed" if isinstance(error, Exception) else "interrupted"
    orderly = reason is None
    reason = reason or ("stopped" if run.stopped else "normal_completion")
    failures: list[BaseException] = []
    verdicts: list[Verdict] = []
    route = () if run.claims.lost else run.routes[RunCompleted]  # hooks that were taken serve their new run
    try:
        try:
            run.scopes.close(EpochScope, error)
        finally:
            event = RunCompleted(run.access, run.identity(), completion_reason=reason)
            for handler in route:
                try:
                    event = dispatch((handler,), event, verdicts)
                except Exception as failure:
                    failures.append(failure)
        if orderly:
            if run.agreement and route:
                run.agreement.agree(route, verdicts)
            deciding.carry_out(run, verdicts, RunCompleted)
            run.save_point()
    finally:
        run.scopes.close(RunScope, error)
    for other in failures if error else failures[1:]:
        warn(f"While cleaning up, {other!r} was raised {other.__notes__[-1]}.")
    if failures and not error:
        raise failures.pop(0)  # held here, it would form a cycle with its traceback, and keep the model alive
