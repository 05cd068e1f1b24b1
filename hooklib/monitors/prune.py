"""Stopping a run that has not reached a given value by a given epoch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attrs import define, field

from hooklib.core import checks
from hooklib.core.directives import TrainingDirective, stop
from hooklib.core.errors import warn
from hooklib.core.events import EpochCompleted, MetricsKnown, TrainingEvent
from hooklib.core.text.reprs import also_takes
from hooklib.core.transformers.routing import on
from hooklib.monitors.filters import Filter, get_last
from hooklib.monitors.monitor import JUDGING_ARGUMENTS
from hooklib.monitors.vocabulary import BestIs, Mode
from hooklib.monitors.watcher import Watcher, takes_effect


@also_takes(JUDGING_ARGUMENTS)
@define(eq=False, repr=False, slots=False, init=False)
class Prune(Watcher):
    """Stops a run that has not reached a given value by a given epoch.

    `trial_values` keeps the values that were judged, by epoch.

    Args:
        thresholds: By epoch, the value that the metric must beat then. None always stops.

    >>> hl.replay([Prune({2: 0.5}, "loss")], {"loss": [0.9, 0.8, 0.1]}).stop_reason
    'loss is 0.8 at epoch 2, which does not beat the threshold 0.5'
    """

    best_is: BestIs = field(default="auto", on_setattr=takes_effect)
    filter_fn: Filter = field(default=get_last, on_setattr=takes_effect)

    decides = ("stop_after_step",)
    counts_epochs = True

    def __init__(
        self,
        thresholds: Mapping[int, float | None],
        metric: Any = None,
        monitor: Any = None,
        min_delta: float = 1e-8,
        best_is: BestIs = "auto",
        filter_fn: Filter = get_last,
        *,
        mode: Mode | None = None,
        relative: bool = False,
    ) -> None:
        if not isinstance(thresholds, Mapping):
            raise TypeError(f"Prune's thresholds come first and map epochs to values, not {thresholds!r}.")
        for epoch, threshold in thresholds.items():
            checks.whole_number("An epoch of Prune's thresholds", epoch, at_least=1)
            checks.number("A threshold", 0 if threshold is None else threshold, "[-inf, inf]")
        self.__attrs_init__(metric, monitor, min_delta, best_is, filter_fn, mode=mode, relative=relative)
        self.thresholds = self.parameters["thresholds"] = dict(thresholds)
        self.trial_values: dict[int, float] = {}
        self._judged = 0

    def __call__(self, event: TrainingEvent, /) -> TrainingDirective | None:
        if self.monitor.extractor.find_name(event):
            self._check_direction()
        if not self.monitor.record_metric_value(event) or event.epoch not in self.thresholds:
            return None
        assert self.monitor.filtered_value is not None
        self.trial_values[event.epoch] = self.monitor.filtered_value
        return None if getattr(event, "mid_epoch", False) else self._judge(event.epoch)

    @on(EpochCompleted)
    def _judge_last_value(self, event: EpochCompleted) -> TrainingDirective | None:
        return self._judge(event.epoch) if event.epoch in self.thresholds and event.epoch != self._judged else None

    @on(MetricsKnown)
    def _names_known(self, event: MetricsKnown) -> None:
        self._plateau.check_name(event)
        if self.monitor.extractor.found:
            self._check_direction()

    def _check_direction(self) -> None:
        if self.monitor.best_is == "auto":
            name = self.monitor.metric_name
            raise ValueError(f"Prune cannot tell which way {name} is better. Give mode='min' or mode='max'.")

    def _judge(self, epoch: int) -> TrainingDirective | None:
        self._judged = epoch
        name = self.monitor.metric_name
        value = self.trial_values.get(epoch)
        threshold = self.thresholds[epoch]
        standing = f"{name} is {'unknown' if value is None else format(value, '.4g')} at epoch {epoch}"
        if threshold is None:
            return stop(f"{standing}, where the threshold None ends every run")
        if value is None:
            warn(f"Prune has a threshold for epoch {epoch}, which gave it no {name}. Validate in that epoch.")
        elif not self.monitor.is_better(value, threshold):
            return stop(f"{standing}, which does not beat the threshold {threshold:.4g}")
        return None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"trial_values": list(self.trial_values.items()), "judged": self._judged}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.trial_values = dict(state["trial_values"])
        self._judged = state["judged"]

    def reset(self) -> None:
        super().reset()
        self.trial_values = {}
        self._judged = 0


PruneCallback = Prune
