"""The hook with which `Trainer` switches a schedule-free optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from hooklib.core.events import ModelReady, RunCompleted, TrainingEvent
from hooklib.core.transformers.payload import around
from hooklib.core.transformers.routing import on, priority


class ScheduleFree:
    """Has the optimizer in train mode for training, and in eval mode for validation and at the end."""

    decides = ()

    @priority(-math.inf)
    @on(ModelReady)
    def _train(self, event: ModelReady) -> None:
        event.optimizer.train()

    @priority(-math.inf)
    @around("validation", optional=True)
    @contextmanager
    def _validate(self, event: TrainingEvent) -> Iterator[None]:
        event.optimizer.eval()
        try:
            yield
        finally:
            event.optimizer.train()

    @priority(-math.inf)
    @on(RunCompleted)
    def _finish(self, event: RunCompleted) -> None:
        if event.completion_reason in ("normal_completion", "stopped"):  # otherwise it is to go on, to the bit
            event.optimizer.eval()
