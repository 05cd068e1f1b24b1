"""What rules for stopping save and cost on recorded learning curves.

The file is a CSV table with the columns task, run, epoch, metric, mode and value. Each metric whose name starts with
"val" is a curve. Figures are means over a task's curves or sweeps, and then over tasks.
"""

from __future__ import annotations

import argparse
import random
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean, median
from typing import Any

import pandas

import hooklib as hl

Sweep = dict[str, hl.History]
SWEEP_RULES: dict[str, Callable[[list[hl.History]], Any]] = {
    "patience 10": lambda earlier: hl.EarlyStopping(patience=10),
    "behind(grace=0)": lambda earlier: hl.stop() | hl.when(hl.behind(earlier, grace=0)),
    "behind()": lambda earlier: hl.stop() | hl.when(hl.behind(earlier)),
}


def read(path: str) -> dict[str, dict[str, Sweep]]:
    """By task, metric and run. A metric is renamed so that its name says which way it is better."""
    tasks: dict[str, dict[str, Sweep]] = defaultdict(lambda: defaultdict(dict))
    table = pandas.read_csv(path).sort_values("epoch")
    for (task, metric, mode, run), curve in table.groupby(["task", "metric", "mode", "run"]):
        if metric.startswith("val"):
            values = curve["value"] if mode == "min" else -curve["value"]
            rows = [{"epoch": epoch, "val_loss": value} for epoch, value in enumerate(values, start=1)]
            tasks[task][metric][f"{run} {metric}"] = hl.History(rows)
    return tasks


def candidates(count: int) -> dict[str, Any]:
    """Those that the manual names come first."""
    patiences = [3, 10, 30, hl.share_of_remaining(0.28), *range(4, 10), *range(11, 30), 40]
    return {f"patience={patience}": hl.EarlyStopping(patience=patience) for patience in patiences[:count]}


def one_at_a_time(tasks: dict[str, dict[str, Sweep]]) -> None:
    by_task = [{name: run for sweep in task.values() for name, run in sweep.items()} for task in tasks.values()]
    tables = [hl.what_if(candidates(4), runs).rows for runs in by_task]
    for rows in zip(*tables, strict=True):
        share, regret = (fmean(row[name] for row in rows) for name in ("share", "regret"))
        worst = max(row["regret"] for row in rows)
        print(f"{rows[0]['candidate']:36} share {share:6.1%}  regret {regret:6.1%}  on the worst task {worst:6.1%}")
    runs = [run for runs in by_task for run in runs.values()]
    for count, some in [(30, runs), (15, runs), (30, runs[::2])]:
        began = time.perf_counter()
        hl.what_if(candidates(count), some)
        print(f"{count} candidates on {len(some)} curves: {time.perf_counter() - began:.1f} s")


def swept(rule: Callable[[list[hl.History]], Any], runs: list[hl.History]) -> tuple[float, float]:
    """The share of the epochs, and the regret of the best value that the sweep finds."""
    earlier: list[hl.History] = []
    hook = rule(earlier)
    for run in runs:
        earlier.append(hl.replay([hook], run))
    found, best = (min(min(run["val_loss"]) for run in some) for some in (earlier, runs))
    first = median(run["val_loss"][0] for run in runs)
    return sum(map(len, earlier)) / sum(map(len, runs)), min((found - best) / (first - best), 1)


def in_sweeps(tasks: dict[str, dict[str, Sweep]], orders: int) -> None:
    for name, rule in SWEEP_RULES.items():
        chance = random.Random(0)
        means = []
        for task in tasks.values():
            sweeps = [list(sweep.values()) for sweep in task.values()]
            results = [swept(rule, chance.sample(runs, len(runs))) for runs in sweeps for _ in range(orders)]
            means.append(list(map(fmean, zip(*results, strict=True))))
        share, regret = map(fmean, zip(*means, strict=True))
        print(f"a sweep with {name:23} share {share:6.1%}  regret {regret:6.2%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves")
    parser.add_argument("--orders", type=int, default=20, help="in how many random orders each sweep is run")
    arguments = parser.parse_args()
    curves = read(arguments.curves)
    one_at_a_time(curves)
    in_sweeps(curves, arguments.orders)
