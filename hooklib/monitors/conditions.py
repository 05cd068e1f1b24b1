"""Conditions on metrics, for `when`."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Self, TypedDict, Unpack

from hooklib.core import checks
from hooklib.core.errors import MetricNotFoundError, warn
from hooklib.core.events import MetricsKnown
from hooklib.core.metrics import Metrics
from hooklib.core.text.reprs import also_takes, given, show_call
from hooklib.core.transformers.conditions import Condition
from hooklib.core.transformers.routing import on
from hooklib.monitors.filters import Filter
from hooklib.monitors.monitor import JUDGING_ARGUMENTS, MetricMonitor, check_choice
from hooklib.monitors.patience import Patience
from hooklib.monitors.vocabulary import BestIs, Mode

PATIENCE = "patience: How many bad checks in a row it takes, or a function of the event that says. 0 acts as 1.\n"
COOLDOWN = "cooldown: How many checks after that are not counted.\n"
START_FROM_EPOCH = "start_from_epoch: Checks in earlier epochs move the best value, but are not counted.\n"
_OPTIONS = "options: The keywords above that the signature does not list."


class MonitorOptions(TypedDict, total=False):
    """The further arguments of `MetricMonitor`."""

    monitor: Any
    min_delta: float
    best_is: BestIs | None
    filter_fn: Filter
    mode: Mode | None
    relative: bool


class Improved(Condition):
    """Holds at each good check."""

    _had_a_value = False

    def __init__(self, monitor: MetricMonitor, source: str) -> None:
        self.monitor = monitor
        self.source = source
        self.metric_key = monitor.extractor.wanted
        monitor.extractor.subject = source

    def __call__(self, event: Any) -> bool:
        return self._record(event) and self.monitor.is_improving()

    def had_a_value(self, event: Any) -> bool:
        return self._had_a_value

    def _record(self, event: Any) -> bool:
        self._had_a_value = self.monitor.record_metric_value(event)
        return self._had_a_value

    def explain(self) -> str:
        return self.monitor.explain()

    @on(MetricsKnown)
    def check_name(self, event: MetricsKnown) -> None:
        extractor = self.monitor.extractor
        if extractor.monitor is not None:
            return
        known = event.metrics
        if isinstance(known, Metrics) and known.expected.may_be_a_key(extractor.wanted or "", known):
            return  # which is checked when that measure has run
        try:
            extractor.require_name(event)
            check_choice(self.monitor, event, settled=len(event.access.history or ()))
        except MetricNotFoundError as error:
            if extractor.wanted is not None or not event.metrics or event.access.is_replay:
                raise
            warn(f"{error} Until then it waits for another.")  # a loop may well report its clock first

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.monitor.load_state_dict(state["monitor"])

    def reset(self) -> None:
        self.monitor.reset()

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), monitor=copy.copy(self.monitor))
        twin.monitor.extractor = copy.copy(self.monitor.extractor)
        twin.reset()
        return twin

    def __repr__(self) -> str:
        return self.source


class Plateau(Improved):
    """Holds on the `patience`-th bad check in a row, and then counts again from 0."""

    def __init__(self, monitor: MetricMonitor, source: str, cooldown: int = 0, start_from_epoch: int = 1) -> None:
        super().__init__(monitor, source)
        self.cooldown = checks.whole_number("cooldown", cooldown)
        self.start_from_epoch = checks.whole_number("start_from_epoch", start_from_epoch)
        self._cooling = 0
        self._explanation = ""

    @property
    def counts_epochs(self) -> bool:
        return self.start_from_epoch > 1

    def __call__(self, event: Any) -> bool:
        monitor = self.monitor
        if not self._record(event):
            return False
        if self._cooling or max(getattr(event, "epoch", 1), 1) < self.start_from_epoch:
            self._cooling = max(self._cooling - 1, 0)
            monitor.reset_patience()
        if monitor.is_patient():
            return False
        self._explanation = monitor.explain()
        self._cooling = self.cooldown
        monitor.reset_patience()
        return True

    def explain(self) -> str:
        return self._explanation

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"cooling": self._cooling}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._cooling = state["cooling"]

    def reset(self) -> None:
        super().reset()
        self._cooling = 0


class Beyond(Improved):
    """Holds at each new value on one side of a limit."""

    def __init__(self, side: str, metric: Any, limit: float) -> None:
        if checks.is_number(metric):
            raise TypeError(f"{side} takes the metric first, as in {side}('val_loss', {metric}).")
        self.side = side
        self.limit = checks.number(f"{side}'s value", limit, "[-inf, inf]")
        super().__init__(MetricMonitor(metric, mode="min"), show_call(side, metric, limit))  # any mode will do

    def __call__(self, event: Any) -> bool:
        if not self._record(event):
            return False
        value = self.monitor.history[-1]
        return value > self.limit if self.side == "above" else value < self.limit

    def explain(self) -> str:
        return f"{self.monitor.metric_name} is {self.monitor.history[-1]:.4g}, {self.side} {self.limit:.4g}"


def above(metric: Any, value: float) -> Condition:
    """Holds at a row whose new value of `metric` is greater than `value`. NaN is not.

    >>> hl.replay([hl.stop() | hl.when(above("val_loss", 10))], {"val_loss": [2, 10, 40]}).stop_reason
    'val_loss is 40, above 10'
    """
    return Beyond("above", metric, value)


def below(metric: Any, value: float) -> Condition:
    """Holds at a row whose new value of `metric` is less than `value`. NaN is not.

    >>> below("val_loss", 0.1) & ~hl.improved("val_accuracy")
    below('val_loss', 0.1) & ~improved('val_accuracy')
    """
    return Beyond("below", metric, value)


@also_takes(JUDGING_ARGUMENTS)
@also_takes(PATIENCE + COOLDOWN + START_FROM_EPOCH + _OPTIONS)
def plateau(
    metric: Any = None,
    patience: Patience = 0,
    *,
    cooldown: int = 0,
    start_from_epoch: int = 1,
    **options: Unpack[MonitorOptions],
) -> Condition:
    """Holds on the `patience`-th bad check in a row.

    >>> hook = hl.stop() | hl.when(plateau("val_loss", patience=2))
    >>> hl.replay([hook], {"val_loss": [1, 1, 1, 1]}).stop_reason
    'val_loss has not improved on 1 (epoch 1) for 2 checks'
    """
    shown = given(patience=patience or None, cooldown=cooldown or None)
    shown |= {"start_from_epoch": start_from_epoch} if start_from_epoch != 1 else {}
    source = show_call("plateau", *given(metric=metric).values(), **shown, **options)
    return Plateau(MetricMonitor(metric, patience=patience, **options), source, cooldown, start_from_epoch)


@also_takes(JUDGING_ARGUMENTS)
@also_takes(_OPTIONS)
def improved(metric: Any = None, **options: Unpack[MonitorOptions]) -> Condition:
    """Holds at each check that beats the best so far by more than the margin.

    >>> history = hl.replay([hl.save("best") | hl.when(improved())], {"val_loss": [3, 1, 2]})
    >>> [decision.epoch for decision in history.decisions]
    [1, 2]
    """
    source = show_call("improved", *given(metric=metric).values(), **options)
    return Improved(MetricMonitor(metric, **options), source)
