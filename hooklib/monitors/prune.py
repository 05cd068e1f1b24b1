"""Stopping a run that has not reached a given value by a given epoch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attrs import define, field

from hooklib.core import checks
from hooklib.core.directives import TrainingDirective, stop
from hooklib.core.events import EpochCompleted, TrainingEvent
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
        thresholds: By epoch, the value that the metric must beat then, or at its next check. None always stops.

    >>> hl.replay([Prune({2: 0.5}, "loss")], {"loss": [0.9, 0.8, 0.1]}).stop_reason
    'loss is 0.8 at epoch 2, which does not beat the threshold 0.5'
    """

    best_is: BestIs | None = field(default=None, on_setattr=takes_effect)
    filter_fn: Filter = field(default=get_last, on_setattr=takes_effect)

    decides = ("stop_after_step",)
    counts_epochs = True

    def __init__(
        self,
        thresholds: Mapping[int, float | None],
        metric: Any = None,
        monitor: Any = None,
        min_delta: float = 1e-8,
        best_is: BestIs | None = None,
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
        self.monitor.may_guess = False
        self.trial_values: dict[int, float] = {}
        self._judged = 0

    def __call__(self, event: TrainingEvent, /) -> TrainingDirective | None:
        if not self.monitor.record_metric_value(event):
            return None
        assert self.monitor.filtered_value is not None
        for epoch in self._unjudged(event.epoch):
            self.trial_values[epoch] = self.monitor.filtered_value
        return self._judge(event.epoch - 1 if getattr(event, "mid_epoch", False) else event.epoch)

    @on(EpochCompleted)
    def _judge_last_value(self, event: EpochCompleted) -> TrainingDirective | None:
        return self._judge(event.epoch)

    def _unjudged(self, up_to: int) -> list[int]:
        return sorted(epoch for epoch in self.thresholds if self._judged < epoch <= up_to)

    def _judge(self, up_to: int) -> TrainingDirective | None:
        """A threshold whose epoch had no value waits for the next."""
        for epoch in self._unjudged(up_to):
            value = self.trial_values.get(epoch)
            threshold = self.thresholds[epoch]
            if value is None and threshold is not None:
                continue
            self._judged = epoch
            shown = "unknown" if value is None else format(value, ".4g")
            standing = f"{self.monitor.metric_name} is {shown} at epoch {up_to}"
            if value is None or threshold is None:
                return stop(f"{standing}, where the threshold None ends every run")
            if not self.monitor.is_better(value, threshold):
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
