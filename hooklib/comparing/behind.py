"""`behind`: whether a run lags behind earlier ones."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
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
from hooklib.monitors.vocabulary import Direction, Mode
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
    """Holds when the run's best so far is worse than a quantile of the earlier runs' values at the same check.

    Runs that `behind` stopped are left out. Any other that ended earlier counts with its best value from then on.

    Args:
        runs: A list or mapping of anything that `replay` reads. It is read when a run starts, so you can append to it.
        metric: The name of the metric to watch. By default, the validation loss.
        quantile: Counted from the best end, so a smaller one is stricter.
        grace: It never holds in this first share of the longest run's checks.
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

    def bars(self, curves: list[list[float]]) -> list[float]:
        """The loss to keep up with at each check. The last is for all checks after the end of the longest run."""
        if len(curves) < self.min_runs:
            return [math.inf]
        longest = max(map(len, curves))
        padded = [curve + [min(curve)] * (longest + 1 - len(curve)) for curve in curves]
        bars = [_quantile(sorted(values), self.quantile) for values in zip(*padded, strict=True)]
        spared = math.floor(round(self.grace * longest, 9))
        return [math.inf] * spared + bars[spared:]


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
        return super().state_dict() | {"bars": list(self._bars), "count": self._count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._bars = list(state["bars"])
        self._count = state["count"]

    def reset(self) -> None:
        super().reset()
        self._earlier = None
        self._bars = [math.inf]
        self._count = 0

    def _set_the_bars(self, event: Any) -> None:
        if self._earlier is None:  # it is called outside a run
            self.read_runs(event)
        mode = "min" if self._better() == "lower" else "max"
        curves = []
        for run, history in self._earlier or ():
            with run.blamed():
                curves.append(Curve.of(history, self.monitor.metric_name, mode).losses())
        self._bars = self._rule.bars(curves)
        self._count = len(curves)

    def _better(self) -> Direction:
        if self.monitor.best_is == "auto":
            raise ValueError(f"It is not known which way {self.monitor.metric_name} is better. Give behind a mode.")
        return self.monitor.best_is

    def _best(self) -> float:
        best = self.monitor.best_value
        return math.inf if best is None else as_loss(best, self._better())

    def _bar(self) -> float:
        return self._bars[min(len(self.monitor.history), len(self._bars)) - 1]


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
