"""The hook with which `Trainer` switches a schedule-free optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hooklib import tensors
from hooklib.core.events import ModelReady, RunCompleted, TrainingEvent
from hooklib.core.transformers.payload import around
from hooklib.core.transformers.routing import on, priority


class ScheduleFree:
    """Has the optimizer in train mode for training, and in eval mode for validation and at the end."""

    decides = ()

    @priority(-math.inf)
    @on(ModelReady)
    def _train(self, event: ModelReady) -> None:
        _switch(event, training=True)

    @priority(-math.inf)
    @around("validation", optional=True)
    @contextmanager
    def _validate(self, event: TrainingEvent) -> Iterator[None]:
        _switch(event, training=False)
        try:
            yield
        finally:
            _switch(event, training=True)

    @priority(-math.inf)
    @on(RunCompleted)
    def _finish(self, event: RunCompleted) -> None:
        if event.completion_reason in ("normal_completion", "stopped"):  # otherwise it is to go on, to the bit
            _switch(event, training=False)


def _switch(event: TrainingEvent, training: bool) -> None:
    optimizers: list[Any] = list(filter(tensors.is_schedule_free, event.optimizers))
    for optimizer in optimizers:
        if training:
            optimizer.train()
        else:
            optimizer.eval()
