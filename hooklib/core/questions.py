"""Questions that a run asks its hooks. They are routed and gated like events, but answered with a value."""

from __future__ import annotations

from hooklib.core.events import (
    EVENTS,
    BatchPrepared,
    EpochStarted,
    ForwardCompleted,
    ModelReady,
    TrainingEvent,
    ValidationCompleted,
)


class RunScope(TrainingEvent):
    """Which context should the run be in? The other scopes ask the same."""

    _asks = "around('run')"


class EpochScope(TrainingEvent):
    _asks = "around('epoch')"
    _counter = "epoch"


class BatchScope(TrainingEvent):
    _asks = "around('batch')"
    _counter = "global_batch_step"


class ValidationScope(TrainingEvent):
    _asks = "around('validation')"
    _counter = "epoch"


class StepWrapping(TrainingEvent):
    """Which function should take over this batch's forward and backward pass?"""

    _asks = "wrap_step"
    _counter = "global_batch_step"


class MetricsKnown(TrainingEvent):
    """The names of the metrics are all known now: is yours among them?"""

    _asks = "the check of metric names"
    _listed = False


class RunResumed(TrainingEvent):
    """Which changes had you made to the schedule? The answer lists `(epoch, change)` pairs."""

    _asks = "resume"
    _listed = False


SCOPES: dict[str, type[TrainingEvent]] = {
    "run": RunScope,
    "epoch": EpochScope,
    "batch": BatchScope,
    "validation": ValidationScope,
}
QUESTIONS = (*SCOPES.values(), StepWrapping, MetricsKnown, RunResumed)
_ASKED_BEFORE: dict[type, type[TrainingEvent]] = {
    ModelReady: RunScope,
    EpochStarted: EpochScope,
    BatchPrepared: BatchScope,
    ForwardCompleted: StepWrapping,
    ValidationCompleted: ValidationScope,
}
IN_ORDER = tuple(kind for event in EVENTS for kind in (_ASKED_BEFORE.get(event), event) if kind)


def title(kind: type[TrainingEvent]) -> str:
    """What users call an event or a question."""
    return kind._asks or kind.__name__
