"""Pruning Optuna trials, in any loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hooklib.core import checks
from hooklib.core.directives import TrainingDirective, stop
from hooklib.core.errors import RefusedError, require
from hooklib.core.events import RunCompleted, TrainingEvent
from hooklib.core.metric_names import read
from hooklib.core.text.reprs import show
from hooklib.core.transformers.routing import on, priority
from hooklib.monitors.filters import Filter, get_last
from hooklib.monitors.vocabulary import direction_of
from hooklib.monitors.watcher import Watcher

__all__ = ["OptunaPruning"]
_TrialPruned = require("optuna", "optuna", "hooklib.adapters.optuna").TrialPruned


class OptunaPruning(Watcher):
    """Reports each value of a metric to a trial, and stops the run when the study's pruner says so.

    `TrialPruned` is raised after all clean-up. Values are reported under their epoch, or under the next free
    number if an epoch has several.

    Args:
        trial: The trial that the objective was given.
        metric: The name of the metric, or a metric object. It must be better in the study's direction.
            By default, the validation loss, or in a study that maximises, the one validation metric that should rise.
        filter_fn: A function from the values so far to the one that is reported, such as `trailing_mean(3)`.

    >>> import optuna
    >>> trial = optuna.create_study().ask()
    >>> OptunaPruning(trial, "val_loss")
    OptunaPruning(trial, 'val_loss')
    """

    decides = ("stop_after_step",)
    _reported: int
    _verdict: str

    def __init__(self, trial: Any, metric: Any = None, *, filter_fn: Filter = get_last) -> None:
        if not hasattr(trial, "should_prune"):
            raise TypeError(f"Give the trial first, as in OptunaPruning(trial, 'val_loss'), not {trial!r}.")
        super().__init__(metric, mode="min")  # the pruner knows the direction, and the monitor only finds values
        checks.function("filter_fn", filter_fn)
        self.monitor.filter_fn = filter_fn
        self.trial = trial
        self.parameters = {"metric": metric}
        self.reset()

    def __repr__(self) -> str:
        filter_fn = self.monitor.filter_fn
        options = "" if filter_fn is get_last else f", filter_fn={show(filter_fn)}"
        return f"OptunaPruning(trial, {show(self.metric)}{options})"

    def __call__(self, event: TrainingEvent, /) -> TrainingDirective | None:
        if not self.monitor.history:
            self._follow_the_study(event)
        if not self.monitor.record_metric_value(event):
            return None
        value = self.monitor.filtered_value
        self._reported = max(event.epoch, self._reported + 1)
        self.trial.report(value, self._reported)
        if self.trial.should_prune():
            self._verdict = f"Optuna pruned the trial: {self.monitor.metric_name} is {value:.4g} at epoch {event.epoch}"
            return stop(self._verdict)
        return None

    def _follow_the_study(self, event: TrainingEvent) -> None:
        """A filter of the user's own may well turn the metric around."""
        extractor = self.monitor.extractor
        study = getattr(self.trial, "study", None)
        if study is None or self.monitor.filter_fn.__module__ != get_last.__module__ or not extractor.find_name(event):
            return
        goal = study.direction.name.lower()
        wanted = "higher" if goal == "maximize" else "lower"
        if extractor.get_metric_best_is() in (None, wanted):
            return
        split = read(extractor.found or "").split
        fitting = [name for name in event.metrics if direction_of(name) == wanted and read(name).split == split]
        if self.metric is not None or len(fitting) != 1:
            raise RefusedError(
                f"The study is to {goal}, so {extractor.found} would have it prune the best trials. "
                f"Give OptunaPruning a metric for which {wanted} is better. Reported: {', '.join(fitting) or 'none'}."
            )
        extractor.found = fitting[0]

    @priority(float("inf"))
    @on(RunCompleted)
    def _raise(self, event: RunCompleted) -> None:
        if self._verdict and event.completion_reason == "stopped":
            raise _TrialPruned(self._verdict)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reported": self._reported, "verdict": self._verdict}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._reported = state["reported"]
        self._verdict = state["verdict"]

    def reset(self) -> None:
        super().reset()
        self._reported = 0
        self._verdict = ""
