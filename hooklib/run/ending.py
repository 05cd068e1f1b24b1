"""The last calls that hooks get: those that a stop owes to periodic hooks, and `RunCompleted`."""

from __future__ import annotations

from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch.calling import HookDirective, Route, dispatch, make_final_calls
from hooklib.core.events import CompletionReason, EpochCompleted, RunCompleted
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


class CleanUp:
    """Sends `RunCompleted` so that every hook gets it, even if another raises."""

    def __init__(self, sender: Sender, route: Route) -> None:
        self.failures: list[Exception] = []
        self._sender = sender
        self._route = route
        self._directives: list[HookDirective] = []

    def send(self, reason: CompletionReason, left_early: bool) -> None:
        event = RunCompleted(
            self._sender.access, self._sender.identity(), completion_reason=reason, left_early=left_early
        )
        for handler in self._route:
            try:
                event = dispatch((handler,), event, self._directives)
            except Exception as failure:
                self.failures.append(failure)

    def carry_out(self) -> None:
        """Only after an orderly end, at which all ranks are sure to be."""
        if self._route:
            _agree_and_carry_out(self._sender, self._route, self._directives, RunCompleted)


def _agree_and_carry_out(sender: Sender, route: Route, directives: list[HookDirective], kind: type) -> None:
    if sender.agreement:
        sender.agreement.agree(route, directives)
    sender.carry_out(directives, kind)
