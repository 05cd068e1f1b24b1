"""`behind`: whether a run lags behind earlier ones."""

from __future__ import annotations

import bisect
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from attrs import frozen

from hooklib.comparing.runs import Curve, NamedRun, Runs, as_loss, check_is_several, named
from hooklib.core import checks
from hooklib.core.events import ModelReady
from hooklib.core.text.reprs import given, show_call
from hooklib.core.transformers.conditions import Condition
from hooklib.core.transformers.routing import on
from hooklib.monitors.conditions import Improved
from hooklib.monitors.monitor import MetricMonitor
from hooklib.monitors.patience import place_of
from hooklib.monitors.vocabulary import Direction, Mode
from hooklib.reporting.logs.epochs import RowNumber
from hooklib.run.history.history import History

_EXPLANATION = re.compile(r" is behind \d+ earlier runs? at check \d+")  # stored journals have these words


def behind(
    runs: Runs,
    metric: str | None = None,
    *,
    quantile: float = 0.5,
    grace: float = 0.2,
    min_runs: int = 5,
    mode: Mode | None = None,
) -> Condition:
    """Holds when the run's best so far is worse than a quantile of the earlier runs' values at the same place.

    That is the same epoch, or the same step if any of them validates inside its epochs.

    Runs that `behind` stopped are left out. Any other that ended earlier counts with its best value from then on.

    Args:
        runs: A list or mapping of anything that `replay` reads. It is read when a run starts, so you can append to it.
        metric: The name of the metric to watch. By default, the validation loss.
        quantile: Counted from the best end, so a smaller one is stricter.
        grace: It never holds in this first share of the longest run.
        min_runs: It never holds with fewer earlier runs.
        mode: "min" or "max", for a metric whose name does not say which is better.

    >>> earlier = [{"val_loss": [0.9, 0.5, 0.3]}, {"val_loss": [0.9, 0.7, 0.6]}]
    >>> hook = hl.stop() | hl.when(behind(earlier, min_runs=2))
    >>> hl.replay([hook], {"val_loss": [0.9, 0.8, 0.7]}).stop_reason
    'val_loss is behind 2 earlier runs at check 2: its best is 0.8, and their median 0.6'
    """
    check_is_several("behind", runs)
    if isinstance(runs, Iterator):
        raise TypeError("behind reads its runs anew for each run, and an iterator can be read only once. Give a list.")
    rule = _Rule(
        checks.number("behind's quantile", quantile, "[0, 1]"),
        checks.number("behind's grace", grace, "[0, 1]"),
        checks.whole_number("behind's min_runs", min_runs, at_least=1),
    )
    defaults = {"quantile": 0.5, "grace": 0.2, "min_runs": 5}
    shown = {name: getattr(rule, name) for name, default in defaults.items() if getattr(rule, name) != default}
    source = show_call("behind", _Shared(runs), *given(metric=metric).values(), **shown, **given(mode=mode))
    return Behind(MetricMonitor(metric, mode=mode), source, _Shared(runs), rule)


@frozen
class _Rule:
    quantile: float
    grace: float
    min_runs: int

    def bars(self, curves: list[dict[float, float]]) -> tuple[list[float], list[float]]:
        """The places of all checks, and the loss to keep up with from each on. One more is for after the last."""
        if len(curves) < self.min_runs:
            return [], [math.inf]
        places = sorted({place for curve in curves for place in curve})
        spread = [_spread(curve, places) for curve in curves]
        bars = [_quantile(sorted(values), self.quantile) for values in zip(*spread, strict=True)]
        spared = bisect.bisect_right(places, round(self.grace * places[-1], 9))
        return places, [math.inf] * spared + bars[spared:]


@frozen(eq=False, repr=False)
class _Shared:
    """The user's own collection, which copies of the condition go on seeing."""

    runs: Runs

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return "runs"


class Behind(Improved):
    """Its bars are fixed at the first check, and saved, so a resumed run is held to the same."""

    always_explains = True
    _earlier: list[tuple[NamedRun, History]] | None
    _bars: list[float]
    _places: list[float] | None = None  # by default, the numbers of the checks
    _unit = "check"
    _place = 0.0  # of the last check

    def __init__(self, monitor: MetricMonitor, source: str, shared: _Shared, rule: _Rule) -> None:
        super().__init__(monitor, source)
        self._shared = shared
        self._rule = rule
        self.reset()

    @on(ModelReady)
    def read_runs(self, event: Any) -> None:
        histories = [(run, run.history()) for run in named(self._shared.runs)]
        self._earlier = [
            (run, history)
            for run, history in histories
            if history is not event.access.history and not _was_stopped_for_lagging(history)
        ]

    def __call__(self, event: Any) -> bool:
        if not self._record(event):
            return False
        if len(self.monitor.history) == 1:
            self._set_the_bars(event)
        self._place = self._place_of(event)
        return self._best() > self._bar()

    def explain(self) -> str:
        sign = 1 if self._better() == "lower" else -1
        runs = "1 earlier run" if self._count == 1 else f"{self._count} earlier runs"
        mark = "median" if self._rule.quantile == 0.5 else f"{self._rule.quantile:g} quantile"
        best = f"its best is {sign * self._best():.4g}" if self._best() < math.inf else "it has not been finite"
        return (
            f"{self.monitor.metric_name} is behind {runs} at check {len(self.monitor.history)}: "
            f"{best}, and their {mark} {sign * self._bar():.4g}"
        )

    def state_dict(self) -> dict[str, Any]:
        own = {"bars": list(self._bars), "places": self._places, "unit": self._unit, "count": self._count}
        return super().state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._bars = list(state["bars"])
        self._places = state.get("places")
        self._unit = state.get("unit", "check")
        self._count = state["count"]

    def reset(self) -> None:
        super().reset()
        self._earlier = None
        self._bars = [math.inf]
        self._places = None
        self._count = 0

    def _set_the_bars(self, event: Any) -> None:
        if self._earlier is None:  # it is called outside a run
            self.read_runs(event)
        mode = "min" if self._better() == "lower" else "max"
        curves = []
        for run, history in self._earlier or ():
            with run.blamed():
                curves.append(Curve.of(history, self.monitor.metric_name, mode))
        self._unit = _common_unit(curves, event)
        self._places, self._bars = self._rule.bars([_by_place(curve, self._unit) for curve in curves])
        self._count = len(curves)

    def _better(self) -> Direction:
        return "lower" if self.monitor.best_is == "lower" else "higher"

    def _place_of(self, event: Any) -> float:
        if self._unit == "epoch":
            return place_of(event)[0] if event.access.batches_per_epoch else float(event.epoch - _is_mid_epoch(event))
        return float(event.step if self._unit == "step" else len(self.monitor.history))

    def _best(self) -> float:
        best = self.monitor.best_value
        return math.inf if best is None else as_loss(best, self._better())

    def _bar(self) -> float:
        places: Sequence[float] = range(1, len(self._bars)) if self._places is None else self._places
        if not places or self._place > places[-1]:
            return self._bars[-1]
        reached = bisect.bisect_right(places, self._place)
        return self._bars[reached - 1] if reached else math.inf


def _common_unit(curves: list[Curve], event: Any) -> str:
    """Runs with other batch sizes are matched by epoch. Without any counter to go by, checks are counted."""
    epochs = [[row["epoch"] for row in curve.rows] for curve in curves]
    has_finer_checks = any(len(set(numbers)) < len(numbers) for numbers in epochs)
    lacks_epochs = any(isinstance(numbers[0], RowNumber) for numbers in [*epochs, [event.epoch]])
    has_steps = all(curve.rows[-1].get("step") and all("step" in row for row in curve.rows) for curve in curves)
    if has_steps and (event.step or not event.epoch) and (has_finer_checks or lacks_epochs or _is_mid_epoch(event)):
        return "step"
    return "check" if has_finer_checks or event.identity is None else "epoch"


def _is_mid_epoch(event: Any) -> bool:
    return getattr(event, "mid_epoch", False)


def _by_place(curve: Curve, unit: str) -> dict[float, float]:
    places = range(1, len(curve.rows) + 1) if unit == "check" else [row[unit] for row in curve.rows]
    return dict(zip(map(float, places), curve.losses(), strict=True))


def _spread(curve: dict[float, float], places: list[float]) -> list[float]:
    """Its latest value at each of the `places`, and after them. Once it has ended, its best."""
    end = max(curve)
    best = min(curve.values())
    latest = math.inf
    values = []
    for place in places:
        latest = curve.get(place, latest)
        values.append(latest if place <= end else best)
    return [*values, best]


def _was_stopped_for_lagging(history: History) -> bool:
    stops = [decision.reason for decision in history.decisions if decision.directive.stop_after_step]
    return any(map(_EXPLANATION.search, stops))


def _quantile(ordered: list[float], share: float) -> float:
    """With linear interpolation."""
    index, fraction = divmod(share * (len(ordered) - 1), 1)
    low = ordered[int(index)]
    if not fraction or low == math.inf:
        return low
    return low + fraction * (ordered[int(index) + 1] - low)
