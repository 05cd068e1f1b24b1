"""A history as a plot."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from hooklib.core.errors import require
from hooklib.core.metric_names import is_bookkeeping, is_validation
from hooklib.core.metrics import not_reported
from hooklib.monitors.choice import find_metric
from hooklib.monitors.vocabulary import direction_of
from hooklib.reporting.views import Record, columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKS: dict[str, tuple[str, str, Any]] = {
    "lr_scales": ("rate cut", "tab:purple", ":"),
    "restart_schedule": ("restart", "tab:olive", "-."),
    "rollback_tags": ("rollback", "tab:brown", (0, (5, 1))),
    "stop_after_step": ("stop", "tab:red", "--"),
}


def draw(history: Record, metrics: Sequence[str], ax: Axes | None = None) -> Axes:
    names = _chosen(history, metrics)
    axes: Axes = ax or require("matplotlib.pyplot", "matplotlib", "Plotting").subplots(layout="constrained")[1]
    rows = history.rows
    by_step = len({row["epoch"] for row in rows}) < len(rows) and all(row.get("step") for row in rows)
    x = "step" if by_step else "epoch"
    for name in names:
        points = [(row[x], row[name]) for row in rows if name in row]
        axes.plot(*zip(*points, strict=True), marker="." if len(points) <= 60 else "", label=_literal(name))
    judged = next(filter(is_validation, names), names[0])
    with suppress(ValueError):  # without a known direction or a finite value, there is no best to mark
        best = history.best(judged)
        label = _literal(f"best {judged}: {best[judged]:.4g}")
        axes.plot(
            best[x], best[judged], "*", color="gold", markeredgecolor="black", markersize=13, label=label, zorder=4
        )
    for field, (label, color, style) in _MARKS.items():
        moments = [getattr(decision, x) for decision in history.decisions if getattr(decision.directive, field)]
        for index, moment in enumerate(moments):
            axes.axvline(moment, color=color, linestyle=style, linewidth=1.1, label="_" if index else label)
    axes.set(xlabel=x, ylabel=_literal(names[0]) if len(names) == 1 else "")
    axes.locator_params(axis="x", integer=True)
    lines: list[Any] = [line for line in axes.get_lines() if line.get_label() != "_"]
    if rates := [(row[x], row["lr"]) for row in rows if "lr" in row]:
        twin = axes.twinx()
        lines += twin.step(*zip(*rates, strict=True), where="pre", color="grey", linewidth=1, label="learning rate")
        twin.set(ylabel="learning rate", ylim=(0, None))
    labels = [line.get_label() for line in lines]
    axes.legend(lines, labels, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize="small")
    return axes


def _chosen(history: Record, metrics: Sequence[str]) -> list[str]:
    known = [name for name in columns(history.rows) if not is_bookkeeping(name)]
    if not known:
        raise ValueError("There is nothing to plot: the history has no rows yet.")
    chosen = []
    for metric in metrics:
        if (name := find_metric(metric, known)) is None:
            raise not_reported("The plot asks for", metric, known)
        chosen.append(name)
    return (
        chosen
        or [name for name in known if "loss" in name.lower()]
        or [name for name in known if direction_of(name)]
        or known
    )


def _literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")
