"""Conditions on metrics, for `when`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypedDict, Unpack

from hooklib.core import checks
from hooklib.core.gates import Condition, check_predicate
from hooklib.core.questions import MetricsKnown
from hooklib.core.source import given, show_call
from hooklib.core.state import Holdings
from hooklib.core.transformers import on
from hooklib.monitors.direction import BestIs, Mode
from hooklib.monitors.filters import Filter
from hooklib.monitors.monitor import MetricMonitor


class MonitorOptions(TypedDict, total=False):
    """The further arguments of `MetricMonitor`."""

    monitor: Any
    min_delta: float
    best_is: BestIs
    filter_fn: Filter
    mode: Mode | None
    relative: bool


class Improved(Condition):
    """Holds at each good check."""

    def __init__(self, monitor: MetricMonitor, source: str) -> None:
        self.monitor, self.source = monitor, source
        self.metric_key = monitor.extractor.wanted
        monitor.extractor.subject = source

    def __call__(self, event: Any) -> bool:
        return self.monitor.record_metric_value(event) and self.monitor.is_improving()

    def explain(self) -> str:
        return self.monitor._explain()

    def check_name(self, event: Any) -> None:
        if self.monitor.extractor.monitor is None:
            self.monitor.extractor._require(event)

    @on(MetricsKnown)
    def _names_known(self, event: MetricsKnown) -> None:
        self.check_name(event)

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
        self.cooldown = checks.whole("cooldown", cooldown)
        self.start_from_epoch = checks.whole("start_from_epoch", start_from_epoch)
        self._cooling, self._explanation = 0, ""

    def __call__(self, event: Any) -> bool:
        monitor = self.monitor
        if not monitor.record_metric_value(event):
            return False
        if self._cooling or max(getattr(event, "epoch", 1), 1) < self.start_from_epoch:
            self._cooling, monitor.bad_checks = max(self._cooling - 1, 0), 0
        if monitor.is_patient():
            return False
        self._explanation = monitor._explain()
        self._cooling, monitor.bad_checks = self.cooldown, 0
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


class _Combined(Holdings, Condition):
    """Several conditions or predicates. Each sees every event, whatever the others say."""

    def __init__(self, combine: Callable[[Iterable[bool]], bool], parts: Iterable[Any]) -> None:
        self.combine, self.name = combine, f"{combine.__name__}_of"
        self.parts = [copy.copy(part) if isinstance(part, Condition) else part for part in parts]
        if not self.parts:
            raise ValueError(f"{self.name} needs at least one condition.")
        for part in self.parts:
            check_predicate(self.name, part)
        super().__init__({str(index): part for index, part in enumerate(self.parts)}, self.name)
        self.metric_key = ",".join(filter(None, (getattr(p, "metric_key", None) for p in self.parts))) or None
        self._held: list[bool] = []

    def __call__(self, event: Any) -> bool:
        self._held = [bool(part(event)) for part in self.parts]
        return self.combine(self._held)

    def explain(self) -> str:
        holding = [part for part, held in zip(self.parts, self._held, strict=True) if held]
        return " and ".join(filter(None, (part.explain() for part in holding if isinstance(part, Condition))))

    def check_name(self, event: Any) -> None:
        for part in self.parts:
            if isinstance(part, Improved | _Combined):
                part.check_name(event)

    _names_known = Improved._names_known

    def __copy__(self) -> _Combined:
        return _Combined(self.combine, self.parts)

    def __repr__(self) -> str:
        return show_call(self.name, *self.parts)


def plateau(
    metric: Any = None,
    patience: int = 0,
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


def improved(metric: Any = None, **options: Unpack[MonitorOptions]) -> Condition:
    """Holds at each check that beats the best so far by more than the margin.

    >>> history = hl.replay([hl.save("best") | hl.when(improved())], {"val_loss": [3, 1, 2]})
    >>> [decision.epoch for decision in history.decisions]
    [1, 2]
    """
    source = show_call("improved", *given(metric=metric).values(), **options)
    return Improved(MetricMonitor(metric, **options), source)


def all_of(*conditions: Callable[[Any], Any]) -> Condition:
    """Holds when all of these conditions or predicates do, at the same row.

    >>> all_of(improved("val_loss"), improved("val_accuracy"))
    all_of(improved('val_loss'), improved('val_accuracy'))
    """
    return _Combined(all, conditions)


def any_of(*conditions: Callable[[Any], Any]) -> Condition:
    """Holds when any of these conditions or predicates does.

    >>> any_of(plateau("val_loss", patience=5), lambda event: event.epoch >= 100)
    any_of(plateau('val_loss', patience=5), <lambda>)
    """
    return _Combined(any, conditions)
