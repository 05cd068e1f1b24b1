"""`call_every`: the gate that counts."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

from attrs import asdict, evolve, frozen

from hooklib.core import checks
from hooklib.core import events as e
from hooklib.core.dispatch.handler import Gate, Handler, opening_of
from hooklib.core.hooks.handlers import handlers
from hooklib.core.hooks.hook import Piped
from hooklib.core.hooks.pipe import Stage
from hooklib.core.hooks.state import Memory
from hooklib.core.metric_names import is_validation
from hooklib.core.text.reprs import also_takes, given
from hooklib.core.transformers.gates import Counting

Unit = Literal["epoch", "step", "batch", "second", "call"]
_TRIGGERS = {"step": e.OptimizerStepCompleted, "second": e.OptimizerStepCompleted, "batch": e.BatchCompleted}

# The field of an event's identity that is counted: by unit, or without one, by event or scope. None counts calls.
_UNIT_COUNTERS = {
    "epoch": "epoch",
    "step": "optimizer_step",
    "batch": "global_batch_step",
    "second": None,
    "call": None,
}
_SCOPE_COUNTERS = {"run": None, "epoch": "epoch", "batch": "global_batch_step", "validation": "epoch"}
_EVENT_COUNTERS: dict[tuple[type, ...], str] = {
    (e.EpochStarted, *e.CLOSING_EVENTS): "epoch",
    (*e.PASS_EVENTS, e.BatchCompleted): "global_batch_step",
    (e.GradientsUnscaled, e.GradientsClipped, e.OptimizerStepStarting): "attempted_updates",
    (e.OptimizerStepCompleted,): "optimizer_step",
}
_COME_AGAIN = (e.ForwardCompleted, e.LossComputed, e.ScopeOpening)
_ARGUMENTS = """
    interval: How many units lie between two calls.
    start: The count at which the calls begin.
    unit: What to count: "epoch", "step", "batch", "second" or "call". By default the trigger's own unit,
        and calls outside a run.
    final: Whether an epoch hook is also called in the epoch in which a hook stops the run.
"""
_COLUMNS = {"epoch": "epoch", "optimizer_step": "step"}  # the counters that a row has
__tracebackhide__ = True


@frozen
class _Period:
    interval: float
    start: float
    unit: Unit | None
    final: bool

    def __attrs_post_init__(self) -> None:
        if callable(self.interval):
            raise TypeError("call_every needs its interval, in parentheses: write @call_every(3).")
        if self.unit is not None:
            checks.choice("call_every's unit", self.unit, _UNIT_COUNTERS)
        if self.unit == "second":
            checks.number("call_every's interval", self.interval, "(0, inf)")
            checks.number("call_every's start", self.start)
        else:
            checks.whole_number("call_every's interval", self.interval, at_least=1)
            checks.whole_number("call_every's start", self.start)

    def is_due(self, n: int) -> bool:
        return n >= self.start and (n - self.start) % self.interval == 0

    def next_due(self, n: int) -> float:
        """The first count after `n`."""
        return max(self.start, n + self.interval - (n - self.start) % self.interval)

    def apply(self, handler: Handler) -> list[Handler]:
        if self.unit in _TRIGGERS:
            handler = handler.implying(_TRIGGERS[self.unit])
        handler = evolve(handler, parameters={**handler.parameters, "interval": self.interval, "start": self.start})
        return [handler.behind(_Timer(self) if self.unit == "second" else _Counter(self))]

    def stage(self) -> Stage:
        options = given(start=self.start or None, unit=self.unit, final=None if self.final else False)
        return Stage("call_every", (self.interval,), options, self.apply, hook_class=CallEvery, counts_calls=True)


@also_takes(_ARGUMENTS)
def call_every(interval: float, start: float = 0, *, unit: Unit | None = None, final: bool = True) -> Counting:
    """Call the hook when the count `n` has `n >= start` and `(n - start) % interval == 0`.

    If its event does not come at such a count, as a row may not, it is called at the next one that does.
    It also decorates a function of any signature, whose calls it counts. While it is shut, that gives None.

    >>> log = call_every(2)(print)
    >>> for loss in [0.9, 0.8, 0.7, 0.6]:
    ...     log(loss)
    0.8
    0.6
    """
    return Counting(_Period(interval, start, unit, final).stage())


def _setting(name: str) -> Any:
    """An argument of `call_every`, as an attribute of the hook."""

    def get(self: CallEvery) -> Any:
        return getattr(self._period(), name)

    def change(self: CallEvery, value: Any) -> None:
        self._change(**{name: value})

    return property(get, change, doc=f"The `{name}` that `call_every` was given.")


@also_takes(_ARGUMENTS)
class CallEvery(Piped):
    """The hook that `call_every` builds: a pipe whose last stage that is.

    Args:
        wrapped: The hook or function to call.

    >>> CallEvery(print, 3).parameters
    {'interval': 3, 'start': 0}
    """

    interval: float = _setting("interval")
    start: float = _setting("start")
    unit: Unit | None = _setting("unit")
    final: bool = _setting("final")

    def __init__(
        self,
        wrapped: Callable[..., Any],
        interval: float,
        start: float = 0,
        *,
        unit: Unit | None = None,
        final: bool = True,
    ) -> None:
        vars(self).update(vars(call_every(interval, start, unit=unit, final=final)(wrapped)))

    def _period(self) -> _Period:
        stage = self._stages[-1]
        return _Period(*stage.args, **{"start": 0, "unit": None, "final": True, **stage.kwargs})

    def _change(self, **changes: Any) -> None:
        period = _Period(**asdict(self._period()) | changes)
        self._stages = (*self._stages[:-1], period.stage())
        own = [handler.gates[-1] for handler in handlers(self) if handler.gated and handler.gates]
        for gate in [*own, *self._copies]:
            if isinstance(gate, _Periodic):
                gate.period = period


class _Periodic(Gate):
    def __init__(self, period: _Period) -> None:
        super().__init__()
        self.period = period
        self.reads_steps = self.waits_for_steps = period.unit == "step"
        self._memory = self.state["call_every"] = Memory()


class _Counter(_Periodic):
    """Opens at most once for each value of its counter. A count that has no such event is served by the next."""

    def opens(self, event: Any) -> bool:
        period = self.period
        memory = self._memory
        counter = self._counter(event)
        if counter is None:
            opening = opening_of(event)
            name = event.access.optimizer_name if isinstance(event, e.TrainingEvent) else ""
            key = f"calls of {name}" if name else "calls"
            if opening is None or opening != memory.get("opening"):
                memory[key] = memory.get(key, 0) + 1
            if opening:
                memory["opening"] = opening
            return period.is_due(memory[key])
        n = getattr(event.identity, counter)
        if not period.is_due(n) and (isinstance(event, e.STEP_EVENTS) or not self._is_overdue(event, counter)):
            if period.final and counter == "epoch" and n >= period.start and isinstance(event, e.CLOSING_EVENTS):
                self.missed = event
            return False
        batch = event.identity.global_batch_step
        if memory.get(counter) == n:  # only a second pass over the same batch gets in again, or the same scope
            if isinstance(event, e.ScopeOpening) and event.scope == "epoch":
                return True
            return isinstance(event, _COME_AGAIN) and memory.get("batch") == batch
        memory[counter] = n
        memory["batch"] = batch
        return True

    def may_open(self, event: e.TrainingEvent) -> bool:
        counter = self._counter(event)
        if counter is None or self.period.is_due(getattr(event.identity, counter)):
            return True
        return not isinstance(event, e.STEP_EVENTS) and self._is_overdue(event, counter, on_any_rank=True)

    def in_place_of_epochs(self, needs: Sequence[Any]) -> str | None:
        counters = [_SCOPE_COUNTERS.get(need) if isinstance(need, str) else _counter_of(need) for need in needs]
        if self.period.unit == "epoch" or (self.period.unit is None and "epoch" in counters):
            return f"Write call_every({self.period.interval}, unit='call'), or count updates with unit='step'."
        return None

    def _is_overdue(self, event: e.TrainingEvent, counter: str, on_any_rank: bool = False) -> bool:
        """Whether a call has fallen due since the last event of this kind."""
        n = getattr(event.identity, counter)
        if isinstance(event, e.MetricsReported | e.ValidationCompleted) and counter in _COLUMNS:
            before = _at_the_row_before(event, _COLUMNS[counter], n)
        elif counter == "epoch":
            before = n
        else:
            before = 0 if on_any_rank else self._memory.get(counter, 0)
        return bool(self.period.next_due(before) <= n)

    def _counter(self, event: Any) -> str | None:
        unit = self.period.unit
        if isinstance(event, e.TrainingEvent) and event.identity is not None:
            if unit:
                return _UNIT_COUNTERS[unit]
            kind: Any = type(event)
            return _SCOPE_COUNTERS[event.scope] if isinstance(event, e.ScopeOpening) else _counter_of(kind)
        if unit and _UNIT_COUNTERS[unit]:
            source = self.period.stage()
            raise TypeError(f"{source!r} reads an event's counters. To count calls, leave the unit out.")
        return None


class _Timer(_Periodic):
    """Opens once in each period of the run's clock. Outside a run, time counts from its first call."""

    needs_clock = True
    _first_call: float | None = None

    def opens(self, event: Any) -> bool:
        periods = (self._seconds(event) - self.period.start) // self.period.interval
        if periods <= self._memory.get("periods", -1 if self.period.start else 0):
            return False
        self._memory["periods"] = periods
        return True

    def _seconds(self, event: Any) -> float:
        if isinstance(event, e.TrainingEvent) and event.access.clock is not time.monotonic:
            return event.access.clock()
        now = time.monotonic()
        if self._first_call is None:
            self._first_call = now
        return now - self._first_call


@functools.cache
def _counter_of(kind: Any) -> str | None:
    return next((counter for kinds, counter in _EVENT_COUNTERS.items() if issubclass(kind, kinds)), None)


def _at_the_row_before(event: e.TrainingEvent, column: str, n: int) -> int:
    """The count at the last row, or validation, before this event's. An event that no run has made has none."""
    if not event.access.history:
        return n
    rows = reversed(event.access.history.rows)
    if isinstance(event, e.ValidationCompleted):
        earlier = (row for row in rows if row["step"] != event.step or row["epoch"] != event.epoch)
        return next((row[column] for row in earlier if any(map(is_validation, row))), 0)
    return next((row[column] for row in itertools.islice(rows, 1, 2)), 0)
