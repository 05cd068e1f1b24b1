"""The hot path: calling the hooks of one event, and collecting what they decide."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from attrs import frozen

from hooklib.core.directives import TrainingDirective, merge
from hooklib.core.errors import DirectiveConflictError
from hooklib.core.events import EpochCompleted, TrainingEvent
from hooklib.core.hooks import TrainerHook
from hooklib.core.routing import Routing, Trigger
from hooklib.core.transformers import whereabouts

__tracebackhide__ = True


@frozen(eq=False)
class Handler:
    """A hook with one trigger, in its place."""

    hook: TrainerHook
    name: str
    routing: Routing
    call: Callable[[Any], Any]

    @classmethod
    def of(cls, hook: TrainerHook) -> Handler:
        return cls(hook, hook.base_hook_name, hook._routing, hook._direct())

    @property
    def trigger(self) -> Trigger:
        return () if self.routing.passive else self.routing.trigger or (EpochCompleted,)

    @property
    def label(self) -> str:
        """The hook's source, less the trigger, for a list by event."""
        first, *rest = self.hook._pipeline()
        return " | ".join([first, *(step for step in rest if not step.startswith(("on(", "around(")))])

    def listens_to(self, kind: type) -> bool:
        if not issubclass(kind, TrainingEvent):
            return not self.routing.passive and not self.routing.trigger
        return kind in self.trigger if kind._asks else issubclass(kind, self.trigger)


class Verdict(NamedTuple):
    """A directive, and who gave it."""

    handler: Handler
    directive: TrainingDirective


Route = tuple[Handler, ...]


def route(handlers: Iterable[Handler], kind: type) -> Route:
    """The handlers that an object of this type goes to, in running order."""
    listening = (handler for handler in handlers if handler.listens_to(kind))
    ranked = kind if issubclass(kind, TrainingEvent) else TrainingEvent
    return tuple(sorted(listening, key=lambda handler: handler.routing.priority(ranked)))


def dispatch(route: Route, event: Any, verdicts: list[Verdict]) -> Any:
    """Call each handler, add its directives to `verdicts`, and return the event as they left it."""
    try:
        for handler in route:
            result = handler.call(event)
            if result is not None:
                event = _absorb(result, handler, event, verdicts)
    except Exception as error:
        blame(error, handler, event)
        raise
    return event


def ask(route: Route, question: TrainingEvent) -> list[tuple[Handler, Any]]:
    """Each handler's answer, where it has one."""
    answers = []
    for handler in route:
        try:
            answer = handler.call(question)
        except Exception as error:
            blame(error, handler, question)
            raise
        if answer is not None:
            answers.append((handler, answer))
    return answers


def merged(verdicts: Sequence[Verdict]) -> TrainingDirective | None:
    """One directive for all, or a conflict that names both hooks."""
    if len(verdicts) < 2:
        return verdicts[0].directive if verdicts else None
    try:
        return merge(*(verdict.directive for verdict in verdicts))
    except DirectiveConflictError:
        for first, second in combinations(verdicts, 2):
            try:
                merge(first.directive, second.directive)
            except DirectiveConflictError as conflict:
                raise DirectiveConflictError(
                    f"{first.handler.name} and {second.handler.name} conflict: {conflict} "
                    "Gate one of them, so that they never act together."
                ) from None
        raise


def execute_once(hooks: Iterable[TrainerHook], event: Any) -> Any:
    """What several hooks give when they are called as one, outside a registry."""
    verdicts: list[Verdict] = []
    handlers = [Handler.of(part) for hook in hooks for part in hook._parts()]
    changed = dispatch(route(handlers, type(event)), event, verdicts)
    directive = merged(verdicts)
    if changed is event:
        return directive
    return changed if directive is None else [changed, directive]


def blame(error: Exception, handler: Handler, event: Any) -> None:
    error.add_note(f"in the hook {handler.name}{whereabouts(event)}")


def _absorb(result: Any, handler: Handler, event: Any, verdicts: list[Verdict]) -> Any:
    if isinstance(result, TrainingDirective):
        verdicts.append(Verdict(handler, result))
    elif type(result) is type(event) and isinstance(event, TrainingEvent):
        return result._following(event)
    elif isinstance(result, list | tuple):
        for item in result:
            event = _absorb(item, handler, event, verdicts)
    return event
