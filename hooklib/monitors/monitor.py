"""`MetricMonitor`: the one place that judges whether a metric improves."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

from hooklib.core import checks
from hooklib.core.errors import RefusedError, warn
from hooklib.core.events import MetricsReported
from hooklib.core.metrics import Metrics
from hooklib.core.text.reprs import also_takes
from hooklib.monitors.choice import doubtful, is_held_out, passed_over
from hooklib.monitors.extractor import METRIC_ARGUMENTS, MetricExtractor
from hooklib.monitors.filters import Filter, _MovingAverage, get_last
from hooklib.monitors.patience import Patience, Place, ShareOfRemaining, place_of, share_of_remaining
from hooklib.monitors.vocabulary import BestIs, Direction, Mode, direction_of, stated_direction

JUDGING_ARGUMENTS = (
    METRIC_ARGUMENTS
    + """\
    min_delta: By how much a value must beat the reference to count as better.
    relative: Whether `min_delta` is a share of the reference.
    mode: "min" or "max": which way the metric is better. By default, its object or its name says.
    best_is: The same in other words: "lower" or "higher". "auto" guesses from the first values, if need be.
    filter_fn: A function from the values so far to the one that is judged, such as `trailing_mean(3)`.
"""
)
_SAVED = (
    "best_value", "best_epoch", "filtered_value", "bad_checks", "is_best", "_improving", "_reference",
    "_reference_epoch", "_guess", "_stamp",
)  # fmt: skip


@also_takes(JUDGING_ARGUMENTS)
class MetricMonitor:
    """Checks each new value of a metric. Only `record_metric_value` changes it; asking never does.

    A check is bad unless the filtered value beats the reference by more than the margin. The reference
    moves only then.

    Args:
        patience: After how many bad checks in a row `is_patient` turns false. 0 acts as 1. It may be
            a function of the event, such as `share_of_remaining()`.

    >>> monitor = MetricMonitor("loss", patience=2)
    >>> for loss in [1.0, 0.5, 0.7]:
    ...     _ = monitor.record_metric_value(hl.MetricsReported(hl.TrainingAccess(), row={"loss": loss}))
    >>> monitor.best_value, monitor.is_improving(), monitor.is_patient()
    (0.5, False, True)
    """

    history: list[float]
    _finite: list[float]
    _stamp: int
    _guess: Direction | None
    _reference_epoch: int
    _watched: str | None = None  # the name that the history belongs to
    may_guess = False
    _loaded_at = 0  # the row
    _phase = 0
    _reference_step: int | None = None  # only in a run that checks inside its epochs
    _smoothed: tuple[Filter, float] | None = None  # the last finite value, and the filter that gave it
    _patience_now = 1  # what a function gave at the last check
    _first_check: Place | None = None  # which only such a function needs

    def __init__(
        self,
        metric: Any = None,
        monitor: Any = None,
        min_delta: float = 1e-8,
        patience: Patience = 0,
        best_is: BestIs | None = None,
        filter_fn: Filter = get_last,
        *,
        mode: Mode | None = None,
        relative: bool = False,
    ) -> None:
        checks.function("filter_fn", filter_fn)
        self.extractor = MetricExtractor(metric, monitor)
        self.min_delta = checks.number("min_delta", min_delta)
        self.patience = _checked(patience)
        self.filter_fn = filter_fn
        self.relative = relative
        self.may_guess = best_is == "auto"
        self._stated = stated_direction(best_is, mode)
        self.reset()

    @property
    def metric_name(self) -> str | None:
        """The name that was found, or until then the one that was asked for."""
        return self.extractor.metric_name

    @property
    def best_is(self) -> BestIs:
        """The direction, or "auto" while it is not known."""
        return self._stated or self.extractor.get_metric_best_is() or self._guess or "auto"

    def record_metric_value(self, event: Any) -> bool:
        """Check the metric, if `event` brings a new value of it. Returns whether it did."""
        before = self._watched or self.extractor.found
        values = self.extractor.latest_values(event)
        in_run = isinstance(values, Metrics)  # a run says itself when the names are all known
        name = self.extractor.find_name(event) if in_run else self.extractor.require_name(event)
        if name != before and self.history:
            self._start_again(f"watched {before}, and starts again on {name}, which is now reported")
        if name is None or not self._is_new(name, values, event):
            return False
        check_choice(self, event, self._loaded_at)
        if self._guess not in (None, self.best_is):
            stamp = self._stamp
            self._start_again(f"took {self._guess} for better in the saved run, and starts again")
            self._stamp = stamp
        if in_run and event.access.phase != self._phase:
            self._phase = event.access.phase
            self.reset_patience()
        self._watched = name
        self.extractor.checked_row = self._stamp
        self._check(float(values[name]), getattr(event, "epoch", 0))
        if isinstance(values, Metrics):
            self._note_the_step(name, event)
        if callable(self.patience):
            self._patience_now = checks.whole_number("The patience that a function gives", self._ask(event))
        return True

    def is_better(self, value: float, reference: float) -> bool:
        """Whether `value` beats `reference` by more than the margin."""
        if not math.isfinite(value) or math.isnan(reference):
            return math.isfinite(value)
        margin = self.min_delta * abs(reference) if self.relative and math.isfinite(reference) else self.min_delta
        return self._gain(value, reference) > margin

    def is_improving(self) -> bool:
        """Whether the last check was good. True before the first."""
        return self._improving

    def is_patient(self) -> bool:
        """Whether there have been fewer than `patience` bad checks in a row."""
        return self.bad_checks < max(self._patience_now if callable(self.patience) else self.patience, 1)

    def reset_patience(self) -> None:
        """Count the bad checks from 0 again. The best value stays."""
        self.bad_checks = 0

    def explain(self) -> str:
        """How the metric stands, in words."""
        if self._improving:
            return f"{self.metric_name} improved to {self.filtered_value:.4g}"
        count = "1 check" if self.bad_checks == 1 else f"{self.bad_checks} checks"
        if self._reference is None:
            return f"{self.metric_name} has not been finite for {count}"
        where = f"step {self._reference_step}" if self._reference_step else f"epoch {self._reference_epoch}"
        return f"{self.metric_name} has not improved on {self._reference:.4g} ({where}) for {count}"

    def reset(self) -> None:
        """Forget the metric and all its values."""
        self.extractor.reset()
        self._forget()

    def state_dict(self) -> dict[str, Any]:
        """The values so far and the counts, as plain data."""
        saved = {name.lstrip("_"): getattr(self, name) for name in _SAVED}
        if self._phase:
            saved["phase"] = self._phase
        if self._reference_step is not None:
            saved["reference_step"] = self._reference_step
        if self.history and self.best_is != "auto" and not direction_of(self._watched or ""):
            saved["direction"] = self._guess or self.best_is  # a resumed script need not say it again
        if self._first_check:
            saved |= {"first_check": self._first_check, "patience_now": self._patience_now}
        return {"metric_name": self._watched or self.extractor.found, "history": list(self.history), **saved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a `state` that `state_dict` gave."""
        self.reset()
        vars(self).update({name: state[name.lstrip("_")] for name in _SAVED})
        self.extractor.found = state["metric_name"]
        self.extractor.checked_row = self._stamp
        self.history = list(state["history"])
        self._first_check = state.get("first_check")
        self._reference_step = state.get("reference_step")
        self._guess = state.get("direction", self._guess)
        self._phase = state.get("phase", 0)
        self._loaded_at = self._stamp
        self._patience_now = state.get("patience_now", 1)
        self._watched = self.extractor.found if self.history else None
        self._finite = list(filter(math.isfinite, self.history))

    def __repr__(self) -> str:
        name = self.metric_name or "the validation loss"
        direction = f"{self.best_is} is better, {self._why()}" if self.best_is != "auto" else "no direction yet"
        if not self.history:
            return f"<MetricMonitor of {name}: {direction}; no check yet>"
        best = (
            "no finite value" if self.best_value is None else f"best {self.best_value:.4g} in epoch {self.best_epoch}"
        )
        return f"<MetricMonitor of {name}: {direction}; {best}; bad checks in a row: {self.bad_checks}>"

    def _why(self) -> str:
        if self._stated:
            return "as you said"
        if self.extractor.get_metric_best_is() is None:
            return "by its first values" if self.may_guess else "as in the saved run"
        return "by its name" if self.best_is == direction_of(self.metric_name or "") else "by its object"

    def _ask(self, event: Any) -> int:
        assert callable(self.patience)
        if len(self.history) == 1:
            self._first_check = place_of(event)
        if isinstance(self.patience, ShareOfRemaining):
            return self.patience.after(len(self.history), self._first_check or place_of(event), event)
        return self.patience(event)

    def _start_again(self, why: str) -> None:
        warn(f"{self.extractor.subject} {why}.")
        self._forget()

    def _forget(self) -> None:
        self._smoothed = None
        self._reference_step = None
        self._first_check = None
        self.history = []
        self._watched = None
        self.best_value: float | None = None
        self.best_epoch: int | None = None
        self.filtered_value: float | None = None
        self.bad_checks = 0
        self.is_best = False  # whether the last check gave `best_value`
        self._finite = []
        self._improving = True
        self._reference: float | None = None
        self._reference_epoch = self._stamp = self._loaded_at = self._phase = 0
        self._guess = None
        self._sign = 0

    def _is_new(self, name: str, values: Mapping[str, Any], event: Any) -> bool:
        if isinstance(values, Metrics):
            seen = self._stamp
            self._stamp = values.stamps.get(name, seen)
            return self._stamp != seen
        in_row = self.extractor.monitor is None and isinstance(event, MetricsReported)
        return name in (event.row if in_row else values)

    def _check(self, value: float, epoch: int) -> None:
        self.history.append(value)
        if math.isfinite(value):
            self._finite.append(value)
            value = self._filtered()
        self.filtered_value = value
        finite = math.isfinite(value)
        if finite and self.best_value not in (None, value) and self.may_guess and self.best_is == "auto":
            self._guess_direction(value)
        self.is_best = finite and (self.best_value is None or self._gain(value, self.best_value) > 0)
        if self.is_best:
            self.best_value = value
            self.best_epoch = epoch
        self._improving = finite and (self._reference is None or self.is_better(value, self._reference))
        if self._improving:
            self._reference = value
            self._reference_epoch = epoch
        self.bad_checks = 0 if self._improving else self.bad_checks + 1

    def _note_the_step(self, name: str, event: Any) -> None:
        """Once an epoch turns out to have several checks, the reference is known by its step."""
        if self._reference_step is None and self._reference is not None and event.step and event.access.history:
            rows = event.access.history.rows
            of_this_epoch = itertools.takewhile(lambda row: row["epoch"] == event.epoch, reversed(rows))
            if any(name in row and row["step"] < event.step for row in of_this_epoch):
                steps = (row["step"] for row in rows if name in row and row["epoch"] == self._reference_epoch)
                self._reference_step = next(steps, None)
        if self._reference_step is not None and self._improving:
            self._reference_step = event.step

    def _filtered(self) -> float:
        """A moving average goes on from its last value, and so need not go through all again."""
        function = self.filter_fn
        if isinstance(function, _MovingAverage) and self._smoothed and self._smoothed[0] is function:
            value = function([self._smoothed[1], self._finite[-1]])
        else:
            value = float(function(self._finite))
        self._smoothed = function, value
        return value

    def _gain(self, value: float, reference: float) -> float:
        if value == reference:
            return 0.0
        if not self._sign:
            if self.best_is == "auto":
                raise RefusedError(_asks_for_a_mode(self))
            self._sign = 1 if self.best_is == "higher" else -1
        return self._sign * (value - reference)

    def _guess_direction(self, second: float) -> None:
        first = self.best_value or 0.0
        self._guess = "higher" if second > first else "lower"
        warn(
            f"{self.extractor.subject} guesses that {self._guess} is better for {self.metric_name}, since it "
            f"went from {first:.4g} to {second:.4g}. Say which with mode='min' or mode='max'."
        )


def check_choice(monitor: MetricMonitor, event: Any, settled: int = 0) -> None:
    """Raise if the metric that it has found is a doubtful one, or if nobody has said which way that is better.

    The names of the rows up to `settled` were there when a saved run made its choice.
    """
    extractor = monitor.extractor
    name = extractor.found or ""
    if extractor.wanted is None and not is_held_out(name):
        values = extractor.latest_values(event)
        known = values if isinstance(values, Metrics) else Metrics(dict(values))
        names = [*known, *known.expected.to_come(known)]
        if monitor.history:  # a test score may come with the last row, and does no harm there
            names = [other for other, row in known.first_rows.items() if settled < row < known.rows]
        if others := passed_over(name, dict.fromkeys(names)):
            raise doubtful(extractor.subject, name, others)
    if not monitor.history and monitor.best_is == "auto" and not monitor.may_guess:
        raise RefusedError(_asks_for_a_mode(monitor))


def _asks_for_a_mode(monitor: MetricMonitor) -> str:
    subject = monitor.extractor.subject
    return f"{subject} cannot tell which way {monitor.metric_name} is better. Give mode='min' or mode='max'."


def _checked(patience: Any) -> Patience:
    if patience is share_of_remaining:
        raise TypeError("share_of_remaining needs its parentheses: write patience=share_of_remaining(0.3).")
    return patience if callable(patience) else checks.whole_number("patience", patience)
