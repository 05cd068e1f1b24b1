"""A history as a plot."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from hooklib.core.errors import require
from hooklib.core.metric_names import is_bookkeeping, is_validation
from hooklib.core.metrics import not_reported
from hooklib.core.text.reprs import printable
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
_RATES = "hooklib rates"  # the label of the axes for the rates
_UNNAMED = "_"  # the label of a line that a legend leaves out
_PREFIX = "hooklib history "  # of the id of each history's first line


def new_axes(**options: Any) -> Axes:
    axes: Axes = require("matplotlib.pyplot", "matplotlib", "Plotting").subplots(layout="constrained", **options)[1]
    return axes


def draw(history: Record, metrics: Sequence[str], ax: Axes | None = None, label: str | None = None) -> Axes:
    names = _chosen(history, metrics)
    axes = ax or new_axes()
    earlier = sum((line.get_gid() or "").startswith(_PREFIX) for line in axes.get_lines())
    x = _x_of(history, axes.get_xlabel() if earlier else None)
    owner = label or (f"run {earlier + 1}" if earlier else None)
    prefix = f"{owner}: " if owner else ""
    lines = [_draw_curve(axes, history, x, name, prefix) for name in names]
    lines[0].set_gid(f"{_PREFIX}{earlier + 1}")
    _mark_the_best(axes, history, x, next(filter(is_validation, names), names[0]), prefix)
    _mark_decisions(axes, history, x)
    axes.set(xlabel=x, ylabel=literal(names[0]) if len(names) == 1 else "")
    axes.locator_params(axis="x", integer=True)
    _draw_rates(axes, history, x, {"color": lines[0].get_color(), "linestyle": "--"} if owner else {"color": "grey"})
    _add_legend(axes)
    return axes


def _x_of(history: Record, in_use: str | None) -> str:
    rows = history.rows
    has_steps = all(row.get("step") for row in rows)
    if in_use == "step" and not has_steps:
        raise ValueError("These axes count steps, and this history has none. Draw it first, or on other axes.")
    if in_use in ("step", "epoch"):
        return in_use
    return "step" if has_steps and len({row["epoch"] for row in rows}) < len(rows) else "epoch"


def _draw_curve(axes: Axes, history: Record, x: str, name: str, prefix: str) -> Any:
    points = [(row[x], row[name]) for row in history.rows if name in row]
    marker = "." if len(points) <= 60 else ""
    return axes.plot(*zip(*points, strict=True), marker=marker, label=literal(prefix + name))[0]


def _mark_the_best(axes: Axes, history: Record, x: str, name: str, prefix: str) -> None:
    with suppress(ValueError):  # without a known direction or a finite value, there is no best to mark
        best = history.best(name)
        label = literal(f"{prefix}best {name}: {best[name]:.4g}")
        axes.plot(best[x], best[name], "*", color="gold", markeredgecolor="black", markersize=13, label=label, zorder=4)


def _mark_decisions(axes: Axes, history: Record, x: str) -> None:
    for field, (label, color, style) in _MARKS.items():
        for decision in history.decisions:
            if getattr(decision.directive, field):
                is_named = any(line.get_label() == label for line in axes.get_lines())
                mark = axes.axvline(getattr(decision, x), color=color, linestyle=style, linewidth=1.1)
                mark.set_label(_UNNAMED if is_named else label)


def _rate_axes(axes: Axes) -> Any:
    return next((other for other in axes.get_shared_x_axes().get_siblings(axes) if _is_twin(other, axes)), None)


def _is_twin(other: Any, axes: Axes) -> bool:
    return bool(other.get_label() == _RATES and other.get_subplotspec() == axes.get_subplotspec())


def _draw_rates(axes: Axes, history: Record, x: str, style: dict[str, Any]) -> None:
    if rates := [(row[x], row["lr"]) for row in history.rows if "lr" in row]:
        twin = _rate_axes(axes) or axes.twinx()
        twin.step(*zip(*rates, strict=True), where="pre", linewidth=1, label="learning rate", **style)
        twin.autoscale(axis="y")
        twin.set(label=_RATES, ylabel="learning rate", ylim=(0, None))


def _add_legend(axes: Axes) -> None:
    """Above the axes, where the figure makes room for it. On a figure that would not, inside them."""
    twin = _rate_axes(axes)
    lines = [*axes.get_lines(), *(twin.get_lines() if twin else ())]
    by_label: dict[str, Any] = {}
    for line in lines:
        label = str(line.get_label())
        if label != _UNNAMED and not label.startswith("_child"):
            by_label.setdefault(label, line)
    entries = list(by_label.values()), list(by_label)
    figure: Any = axes.get_figure()
    if figure.get_layout_engine() is None:
        axes.legend(*entries, loc="best", fontsize="small")
    else:
        count = 3 if max(map(len, by_label)) <= 24 else 2
        axes.legend(*entries, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=count, frameon=False, fontsize="small")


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


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics, nor leave out of a legend for its leading underscore."""
    escaped = printable(text).replace("$", r"\$")
    return f"\N{ZERO WIDTH SPACE}{escaped}" if escaped.startswith("_") else escaped
