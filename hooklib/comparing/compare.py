"""`compare`: recorded runs side by side."""

from __future__ import annotations

import functools
import math
from typing import Any

from hooklib.comparing.drawing import draw_curves
from hooklib.comparing.runs import Curve, Runs, at_least_one, check_is_one_metric
from hooklib.comparing.table import Table
from hooklib.monitors.vocabulary import Mode
from hooklib.reporting.progress import with_progress
from hooklib.run.history.stored import plain_summary


def compare(runs: Runs, metric: str | None = None, *, mode: Mode | None = None) -> Table:
    """A table of each run's best and last value, and its `summary`. Its `plot()` draws their curves.

    Args:
        runs: A mapping from names to anything that `replay` reads, or a list of such sources.
        metric: The metric's name. By default, the validation loss.
        mode: "min" or "max", for a metric whose name does not say which is better.

    >>> compare({"small": {"val_loss": [0.9, 0.5, 0.6]}, "large": {"Validation Loss": [0.7, 0.4]}})
    run    best  epoch  step  last  stop_reason
    small   0.5      2         0.6
    large   0.4      2         0.4
    """
    given = at_least_one("compare", runs)
    rows = []
    curves = []
    summaries = []
    for run in with_progress(given, len(given), "compare", "run"):
        history = run.history()
        with run.blamed():
            curve = Curve.of(history, metric, mode)
        last = curve.rows[-1][curve.metric]
        rows.append({"run": run.name, **_best(curve), "last": last, "stop_reason": history.stop_reason})
        curves.append((run.name, curve))
        summaries.append(plain_summary(history.summary))
    check_is_one_metric({name: curve.metric for name, curve in curves})
    names = {name: f"summary/{name}" if name in rows[0] else name for summary in summaries for name in summary}
    for row, summary in zip(rows, summaries, strict=True):
        row |= {column: summary.get(name) for name, column in names.items()}
    return Table(rows, [], functools.partial(draw_curves, curves))


def _best(curve: Curve) -> dict[str, Any]:
    losses = curve.losses()
    if min(losses) == math.inf:  # it diverged at once
        return {"best": math.nan, "epoch": None, "step": None}
    row = curve.rows[losses.index(min(losses))]
    return {"best": row[curve.metric], "epoch": row["epoch"], "step": row.get("step")}
