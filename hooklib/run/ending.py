"""The last calls that hooks get: those that a stop owes to periodic hooks, and `RunCompleted`."""

from __future__ import annotations

from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch.calling import HookDirective, Route, dispatch, make_final_calls
from hooklib.core.errors import warn
from hooklib.core.events import CompletionReason, EpochCompleted, ModelReady, RunCompleted
from hooklib.run.saving.checkpoints import Checkpoints
from hooklib.run.sender import Sender

__tracebackhide__ = True


def call_periodic_hooks(sender: Sender, epoch: int) -> None:
    """Call those that sat out the epoch of a stop. Of what they decide, only a save counts."""
    directives: list[HookDirective] = []
    route = tuple(sorted(sender.wants.handlers, key=lambda handler: handler.routing.priority(EpochCompleted)))
    try:
        for handler in route:
            make_final_calls(handler, epoch, directives)
    finally:
        saves = [
            HookDirective(handler, TrainingDirective(save_tags=directive.save_tags, save_best=directive.save_best))
            for handler, directive in directives
            if directive.save_tags
        ]
        _agree_and_carry_out(sender, route, saves, EpochCompleted)


def complete(
    sender: Sender,
    checkpoints: Checkpoints,
    has_its_hooks: bool,
    reason: CompletionReason | None,
    error: BaseException | None,
    left_early: bool,
) -> None:
    """Every hook gets to clean up, even if another raises, and then the contexts unwind."""
    is_orderly = reason is None and error is None
    route = sender.wants[RunCompleted] if has_its_hooks else ()  # those that were taken serve their new run
    reason = reason or _reason(error, left_early, sender.access.history.stop_reason)
    directives: list[HookDirective] = []
    failures: list[Exception] = []
    try:
        try:
            sender.close_scope("epoch", error)
        finally:
            event = RunCompleted(sender.access, sender.identity(), completion_reason=reason, left_early=left_early)
            for handler in route:
                try:
                    event = dispatch((handler,), event, directives)
                except Exception as failure:
                    failures.append(failure)
        if is_orderly:
            if route:
                _agree_and_carry_out(sender, route, directives, RunCompleted)
            checkpoints.save_requested()
            checkpoints.finish_writing(wait=True)
    finally:
        sender.close_scope("run", error)
    for other in failures if error else failures[1:]:
        warn(f"While cleaning up, {other!r} was raised {other.__notes__[-1]}.")
    if failures and not error:
        raise failures.pop(0)  # held here, it would form a cycle with its traceback, and keep the model alive


def restore_the_best(sender: Sender) -> None:
    """Have only the hooks that change weights end a run that is not running, as they would at its orderly end."""
    changing = {handler.name for handler in sender.wants.handlers if handler.routing.changes_weights}
    for kind in (ModelReady, RunCompleted):
        route = tuple(handler for handler in sender.wants[kind] if handler.name in changing)
        dispatch(route, kind(sender.access, sender.identity()), [])


def _reason(error: BaseException | None, left_early: bool, stop_reason: str | None) -> CompletionReason:
    if isinstance(error, Exception):
        return "failed"
    if error or left_early:
        return "interrupted"
    return "normal_completion" if stop_reason is None else "stopped"


def _agree_and_carry_out(sender: Sender, route: Route, directives: list[HookDirective], kind: type) -> None:
    if sender.agreement:
        sender.agreement.agree(route, directives)
    sender.carry_out(directives, kind)
