"""`call_every`: the gate that counts."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, Literal

from hooklib.core import checks
from hooklib.core.chains import as_hook
from hooklib.core.composition import Transformer, stage
from hooklib.core.events import (
    CLOSING_EVENTS,
    BatchCompleted,
    ForwardCompleted,
    LossComputed,
    OptimizerStepCompleted,
    TrainingEvent,
)
from hooklib.core.gates import Gate
from hooklib.core.hooks import TrainerHook
from hooklib.core.source import given, show_call
from hooklib.core.state import Holders, Memory

Unit = Literal["epoch", "step", "batch", "second", "call"]
_COUNTERS = {"epoch": "epoch", "step": "optimizer_step", "batch": "global_batch_step", "second": None, "call": None}
_TRIGGERS = {"step": OptimizerStepCompleted, "second": OptimizerStepCompleted, "batch": BatchCompleted}
__tracebackhide__ = True


class CallEvery(Gate):
    """The hook that `call_every` builds.

    >>> CallEvery(print, 3).parameters
    {'interval': 3, 'start': 0}
    """

    def __init__(
        self,
        wrapped: Callable[..., Any],
        interval: float,
        start: float = 0,
        *,
        unit: Unit | None = None,
        final: bool = True,
    ) -> None:
        super().__init__(as_hook(wrapped))
        (self._stage,) = call_every(interval, start, unit=unit, final=final)._stages  # type: ignore[assignment]
        self.interval, self.start, self.unit, self.final = interval, start, unit, final
        self.parameters |= {"interval": interval, "start": start}
        self._source, self._memory = self._stage.source, Memory()
        self._missed: TrainingEvent | None = None  # the event that a final call would get
        if unit in _TRIGGERS:
            self._route(self._routing.implying(_TRIGGERS[unit]))

    def _opens(self, event: Any) -> bool:
        if self.unit == "second":
            return self._time_has_come(event)
        memory, counter = self._memory, self._counter(event)
        if counter is None:
            memory["calls"] = memory.get("calls", 0) + 1
            return self._is_due(memory["calls"])
        n = getattr(event.identity, counter)
        if not self._is_due(n):
            if self.final and counter == "epoch" and n >= self.start and isinstance(event, CLOSING_EVENTS):
                self._missed = event
            return False
        if memory.get(counter) == n:  # only a second pass over the same batch gets in again
            again = isinstance(event, ForwardCompleted | LossComputed)
            return again and memory.get("batch") == event.identity.global_batch_step
        memory[counter], memory["batch"] = n, event.identity.global_batch_step
        return True

    def _may_open(self, event: TrainingEvent) -> bool:
        counter = self._counter(event)
        return counter is None or self._is_due(getattr(event.identity, counter))

    def _is_due(self, n: int) -> bool:
        return n >= self.start and (n - self.start) % self.interval == 0

    def _counter(self, event: Any) -> str | None:
        """The field of the identity to count, or None to count calls."""
        if isinstance(event, TrainingEvent) and event.identity is not None:
            return _COUNTERS[self.unit] if self.unit else event._counter
        if self.unit and _COUNTERS[self.unit]:
            raise TypeError(f"{self._source} reads an event's counters. To count calls, leave the unit out.")
        return None

    def _time_has_come(self, event: Any) -> bool:
        in_run = isinstance(event, TrainingEvent) and event.access.clock is not time.monotonic
        now = event.access.clock() if in_run else time.monotonic()
        origin = 0.0 if in_run else vars(self).setdefault("_origin", now)
        periods = (now - origin - self.start) // self.interval
        if periods <= self._memory.get("periods", -1 if self.start else 0):
            return False
        self._memory["periods"] = periods
        return True

    def _held(self) -> Holders:
        return {"call_every": self._memory}


def call_every(interval: float, start: float = 0, *, unit: Unit | None = None, final: bool = True) -> Transformer:
    """Call the hook when `n >= start` and `(n - start) % interval == 0`.

    `n` counts `unit`: by default the trigger's own, and calls outside a run. With `final`, an epoch hook
    is also called in the epoch in which a hook stops the run.

    >>> log = call_every(2)(print)
    >>> for loss in [0.9, 0.8, 0.7, 0.6]:
    ...     log(loss)
    0.8
    0.6
    """
    if callable(interval):
        raise TypeError("call_every needs its interval, in parentheses: write @call_every(3).")
    if unit is not None:
        checks.choice("call_every's unit", unit, _COUNTERS)
    if unit == "second":
        checks.number("call_every's interval", interval, "(0, inf)")
        checks.number("call_every's start", start)
    else:
        checks.whole("call_every's interval", interval, at_least=1)
        checks.whole("call_every's start", start)
    source = show_call("call_every", interval, **given(start=start or None, unit=unit, final=None if final else False))
    return stage(source, CallEvery, interval=interval, start=start, unit=unit, final=final)


def final_calls(hook: TrainerHook, epoch: int, call: Callable[[TrainingEvent], None]) -> None:
    """Make up for the call that a `call_every` in `hook` held back in `epoch`.

    The event goes through the whole pipe, so that a `catch` still catches. The gates that it had passed
    are held open and do not see it twice.
    """
    gates = [layer for layer in hook._layers() if isinstance(layer, Gate)]
    for depth, gate in enumerate(gates, start=1):
        if isinstance(gate, CallEvery) and gate._missed and gate._missed.epoch == epoch:
            event, gate._missed = gate._missed, None
            for outer in gates[:depth]:
                outer._forced = True
            try:
                call(event)
            finally:
                for outer in gates[:depth]:
                    outer._forced = False
