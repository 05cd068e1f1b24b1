"""`what_if`: what each of several hooks would have saved and cost, on recorded runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

from hooklib.comparing.drawing import draw_regrets
from hooklib.comparing.runs import Curve, Runs, as_loss, at_least_one, check_is_one_metric
from hooklib.comparing.table import Table
from hooklib.comparing.trials import Candidates
from hooklib.core.hooks.hook import HookLike, as_hooks
from hooklib.core.metric_names import is_bookkeeping
from hooklib.monitors.vocabulary import Mode
from hooklib.reporting.progress import with_progress
from hooklib.run.history.history import History, recorded


class _Outcome(NamedTuple):
    share: float
    regret: float


def what_if(
    candidates: Mapping[Any, HookLike], runs: Runs, metric: str | None = None, *, mode: Mode | None = None
) -> Table:
    """A table of how much of the runs each candidate would have let run, and how much of their gain that loses.

    `share` is the epochs run over the epochs recorded. `regret` is how far the best value up to the stop falls short
    of the run's best, over the run's gain from its first value. Both are means over the runs.

    Args:
        candidates: A mapping from names to a hook or a list of hooks. Copies of them run.
        runs: A mapping from names to anything that `replay` reads, or a list of such sources.
        metric: The metric that regret is read from. By default, the validation loss.
        mode: "min" or "max", for a metric whose name does not say which is better.

    >>> runs = [{"val_loss": [1.0, 0.6, 0.7, 0.5, 0.6]}, {"val_loss": [1.0, 0.5, 0.6, 0.7, 0.8]}]
    >>> what_if({f"patience {n}": hl.EarlyStopping(patience=n) for n in (1, 2)}, runs)
    candidate   share  regret  worst_regret
    patience 1  60.0%   10.0%         20.0%
    patience 2  90.0%    0.0%          0.0%
    """
    if not isinstance(candidates, Mapping) or not candidates:
        raise TypeError(
            "what_if takes a mapping from names to hooks, as in {'patience 5': EarlyStopping(patience=5)}, "
            f"not {candidates!r}."
        )
    given = at_least_one("what_if", runs)
    trying = Candidates({name: as_hooks(hooks) for name, hooks in candidates.items()})
    outcomes: dict[Any, list[_Outcome]] = {name: [] for name in candidates}
    notes: dict[Any, str] = {}
    metrics = {}
    for run in with_progress(given, len(given), "what_if", "run"):
        with run.blamed():
            history, is_own = recorded(run.source)
            record = _Record(history, Curve.of(history, metric, mode))
            trials = trying.try_on(history, is_own)
        metrics[run.name] = record.metric
        for name, trial in trials.items():
            outcomes[name].append(record.if_ended_after(trial.rows))
            if trial.notes:
                notes.setdefault(name, f"{name}, on {run.name}: {' '.join(trial.notes)}")
    check_is_one_metric(metrics)
    rows = [
        {
            "candidate": name,
            "share": fmean(outcome.share for outcome in results),
            "regret": fmean(outcome.regret for outcome in results),
            "worst_regret": max(outcome.regret for outcome in results),
        }
        for name, results in outcomes.items()
    ]
    return Table(rows, list(notes.values()), functools.partial(draw_regrets, rows))


class _Record:
    """For each row that a replay plays, how far the run has come, and its best value so far."""

    def __init__(self, history: History, curve: Curve) -> None:
        self.metric = curve.metric
        rows = [row for row in history.rows if not all(map(is_bookkeeping, row))]
        self._places = [0, *_places(rows)]
        self._bests = [math.inf]
        for row in rows:
            self._bests.append(min(self._bests[-1], as_loss(row.get(curve.metric, math.nan), curve.better)))

    def if_ended_after(self, rows: int) -> _Outcome:
        best = self._bests[-1]
        share = self._places[rows] / self._places[-1]
        if self._bests[rows] == best:
            return _Outcome(share, 0.0)
        first = next(filter(math.isfinite, self._bests))
        if self._bests[rows] >= first:
            return _Outcome(share, 1.0)
        return _Outcome(share, (self._bests[rows] - best) / (first - best))


def _places(rows: list[dict[str, Any]]) -> list[int]:
    """In epochs. If an epoch has several rows, in steps, or without those in rows."""
    epochs = [row["epoch"] for row in rows]
    if len(set(epochs)) == len(epochs):
        return epochs
    steps = [row.get("step", -1) for row in rows]
    has_steps = steps == sorted(steps) and steps[0] >= 0 and steps[-1] > 0
    return steps if has_steps else list(range(1, len(rows) + 1))
