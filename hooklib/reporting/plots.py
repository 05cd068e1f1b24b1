"""A history as a plot."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import toolz

from hooklib.core.errors import require
from hooklib.core.metric_names import is_bookkeeping, is_validation, read
from hooklib.core.metrics import not_reported
from hooklib.core.text.reprs import printable
from hooklib.monitors.choice import find_metric
from hooklib.monitors.vocabulary import direction_of, is_loss
from hooklib.reporting.views import Record, columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKS: dict[str, tuple[str, str, Any]] = {
    "lr_scales": ("rate cut", "tab:purple", ":"),
    "restart_schedule": ("restart", "tab:olive", "-."),
    "rollback_tags": ("rollback", "tab:brown", (0, (5, 1))),
    "use": ("new phase", "black", "-"),
    "stop_after_step": ("stop", "tab:red", "--"),
}
_RATES = "hooklib rates"  # the label of the axes for the rates
_UNNAMED = "_"  # the label of a line that a legend leaves out
_PREFIX = "hooklib history "  # of the id of each history's first line


def new_axes(**options: Any) -> Axes:
    axes: Axes = require("matplotlib.pyplot", "matplotlib", "Plotting").subplots(layout="constrained", **options)[1]
    return axes


def draw(
    history: Record, metrics: Sequence[str], ax: Axes | None = None, label: str | None = None, log: bool = False
) -> Axes:
    if ax is None:
        figure = require("matplotlib.pyplot", "matplotlib", "Plotting").figure
        return draw_panels(history, metrics, figure, label, log)
    x, colour, is_named = _draw_metrics(ax, history, _chosen(history, metrics), label, log)
    _draw_rates(ax, history, x, {"color": colour, "linestyle": "--"} if is_named else {"color": "grey"}, log)
    _add_legend(ax)
    return ax


def draw_panels(
    history: Record, metrics: Sequence[str], new_figure: Callable[..., Any], label: str | None = None, log: bool = False
) -> Axes:
    kinds = list(toolz.groupby(_kind, _chosen(history, metrics)).values())
    has_rates = any("lr" in row for row in history.rows)
    heights = [3.0 if len(kinds) == 1 else 2.2] * len(kinds) + [0.8] * has_rates
    figure = new_figure(figsize=(6.8, 0.8 + sum(heights)), layout="constrained")
    column: list[Axes] = list(figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0])
    for axes, names in zip(column, kinds, strict=False):
        x, colour, is_named = _draw_metrics(axes, history, names, label, log, names_marks=axes is column[0])
        axes.set_ylabel(literal(names[0] if len(names) == 1 else _kind(names[0])))
        _add_legend(axes)
    if has_rates:
        column[-1].set(label=_RATES, xlabel=x)
        _mark_decisions(column[-1], history, x, is_named=False)
        _draw_rates(column[0], history, x, {"color": colour if is_named else "grey"}, log)
    for axes in column[:-1]:
        axes.xaxis.label.set_visible(False)
    return column[0]


def _kind(name: str) -> str:
    """What it measures, whatever the split."""
    return "loss" if is_loss(name) else " ".join(read(name).words)


def _draw_metrics(
    axes: Axes, history: Record, names: list[str], label: str | None, log: bool, names_marks: bool = True
) -> tuple[str, Any, bool]:
    """Returns what the x axis counts, the first line's colour, and whether the history is named among others."""
    earlier = sum((line.get_gid() or "").startswith(_PREFIX) for line in axes.get_lines())
    x = _x_of(history, axes.get_xlabel() if earlier else None)
    owner = label or (f"run {earlier + 1}" if earlier else None)
    prefix = f"{owner}: " if owner else ""
    lines = [_draw_curve(axes, history, x, name, prefix) for name in names]
    lines[0].set_gid(f"{_PREFIX}{earlier + 1}")
    _mark_the_best(axes, history, x, next(filter(is_validation, names), names[0]), prefix)
    _mark_decisions(axes, history, x, names_marks)
    axes.set(xlabel=x, ylabel=literal(names[0]) if len(names) == 1 else "")
    axes.locator_params(axis="x", integer=True)
    if log:
        axes.set_yscale("log")
    return x, lines[0].get_color(), bool(owner)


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


def _mark_decisions(axes: Axes, history: Record, x: str, is_named: bool) -> None:
    for field, (label, color, style) in _MARKS.items():
        for decision in history.decisions:
            if decision.hook == "use" if field == "use" else getattr(decision.directive, field):
                is_known = not is_named or any(line.get_label() == label for line in axes.get_lines())
                mark = axes.axvline(getattr(decision, x), color=color, linestyle=style, linewidth=1.1)
                mark.set_label(_UNNAMED if is_known else label)


def _rate_axes(axes: Axes) -> Any:
    """Its twin for the rates, or the strip below it."""
    shared = [other for other in axes.get_shared_x_axes().get_siblings(axes) if other.get_label() == _RATES]
    return next((other for other in shared if _is_twin(other, axes) or _is_a_strip(other)), None)


def _is_a_strip(axes: Any) -> bool:
    return bool(axes.yaxis.get_label_position() == "left")


def _is_twin(other: Any, axes: Axes) -> bool:
    return bool(other.get_subplotspec() == axes.get_subplotspec())


def _draw_rates(axes: Axes, history: Record, x: str, style: dict[str, Any], log: bool) -> None:
    if rates := [(row[x], row["lr"]) for row in history.rows if "lr" in row]:
        twin = _rate_axes(axes) or axes.twinx()
        twin.step(*zip(*rates, strict=True), where="pre", linewidth=1, label="learning rate", **style)
        twin.autoscale(axis="y")
        twin.set(label=_RATES, ylabel="rate" if _is_a_strip(twin) else "learning rate")
        if log or twin.get_yscale() == "log":
            twin.set_yscale("log")
            _name_only_the_extremes(twin)
        else:
            twin.set_ylim(0, 1.15 * twin.dataLim.ymax if _is_a_strip(twin) and twin.dataLim.ymax > 0 else None)


def _name_only_the_extremes(axes: Any) -> None:
    extremes = sorted({float(axes.dataLim.minposy), float(axes.dataLim.ymax)})
    if _is_a_strip(axes) and extremes[0] > 0:
        axes.minorticks_off()
        axes.set_yticks(extremes, [f"{value:.2g}" for value in extremes])


def _add_legend(axes: Axes) -> None:
    """Above the axes, where the figure makes room for it. On a figure that would not, inside them."""
    twin = _rate_axes(axes)
    lines = [*axes.get_lines(), *(twin.get_lines() if twin and not _is_a_strip(twin) else ())]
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
