"""The plots of `compare` and `what_if`. The few lines or points that matter most get a colour and a name."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hooklib.comparing.runs import Curve
from hooklib.reporting.plots import literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = [f"tab:{name}" for name in ("blue", "orange", "green", "red", "purple", "brown", "pink", "olive", "cyan")]
_MARKERS = "osD"
_LONGEST_NAME = 36
_MOST_POINTS_NAMED = 18


def draw_curves(curves: Sequence[tuple[Any, Curve]], axes: Axes) -> None:
    by_step = all(_is_by_step(curve) for _, curve in curves)
    ranked = sorted(curves, key=lambda pair: min(pair[1].losses()))
    entries: list[tuple[Any, str]] = []
    for (name, curve), colour in itertools.zip_longest(ranked, _COLOURS[: len(ranked)]):
        places = [row["step"] for row in curve.rows] if by_step else _epochs(curve)
        values = [row[curve.metric] for row in curve.rows]
        style: dict[str, Any] = {"color": colour, "zorder": 3} if colour else {"color": "grey", "alpha": 0.4}
        (line,) = axes.plot(places, values, linewidth=1.5 if colour else 0.8, **style)
        losses = curve.losses()
        best = losses.index(min(losses))
        axes.plot(places[best], values[best], "*", markersize=11 if colour else 6, **style)
        if colour:
            entries.append((line, f"{_short(name)}: {values[best]:.4g}"))
    if len(ranked) > len(entries):
        entries.append((line, f"{len(ranked) - len(entries)} more"))
    metrics = dict.fromkeys(curve.metric for _, curve in curves)
    axes.set(xlabel="step" if by_step else "epoch", ylabel=literal(", ".join(metrics)))
    axes.locator_params(axis="x", integer=True)
    finite = [value for _, curve in curves for row in curve.rows if math.isfinite(value := row[curve.metric])]
    if finite and all(curve.better == "lower" for _, curve in curves) and 0 < 20 * min(finite) < max(finite):
        axes.set_yscale("log")  # or one run that diverges would flatten the rest
    _legend(axes, entries, "best first")


def draw_regrets(rows: Sequence[dict[str, Any]], axes: Axes) -> None:
    front = sorted((row for row in rows if not any(_beats(other, row) for other in rows)), key=_place)
    axes.plot(*zip(*map(_place, front), strict=True), color="grey", linewidth=1, linestyle=":")
    shown = rows if len(rows) <= _MOST_POINTS_NAMED else _spread(front, _MOST_POINTS_NAMED)
    entries: list[tuple[Any, str]] = []
    for row, (marker, colour) in zip(shown, itertools.product(_MARKERS, _COLOURS), strict=False):
        (point,) = axes.plot(*_place(row), marker, color=colour, zorder=3, clip_on=False)
        entries.append((point, _short(row["candidate"])))
    if others := [_place(row) for row in rows if row not in shown]:
        (points,) = axes.plot(*zip(*others, strict=True), ".", color="grey", clip_on=False)
        entries.append((points, f"{len(others)} more"))
    axes.set(xlabel="share of the epochs that are run (%)", ylabel="regret (% of the gain)", ylim=(0, None))
    _legend(axes, entries, None)


def _is_by_step(curve: Curve) -> bool:
    """Whether its epochs say less than its steps, as when they only number the rows of a log."""
    has_steps = all("step" in row for row in curve.rows) and curve.rows[-1]["step"] > 0
    epochs = [row["epoch"] for row in curve.rows if row["epoch"]]
    return has_steps and epochs != list(range(1, len(epochs) + 1))


def _epochs(curve: Curve) -> list[float]:
    """Several checks in one epoch are spread over it."""
    counts = [(epoch, len(list(rows))) for epoch, rows in itertools.groupby(row["epoch"] for row in curve.rows)]
    return [epoch - 1 + (index + 1) / count for epoch, count in counts for index in range(count)]


def _place(row: dict[str, Any]) -> tuple[float, float]:
    return 100 * row["share"], 100 * row["regret"]


def _beats(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one["share"] <= other["share"] and one["regret"] <= other["regret"] and _place(one) != _place(other)


def _spread(items: Sequence[Any], count: int) -> list[Any]:
    """At most `count` of them, from the first to the last."""
    chosen = {round(index * (len(items) - 1) / (count - 1)) for index in range(count)}
    return [items[index] for index in sorted(chosen)]


def _short(name: Any) -> str:
    """Paths differ at their ends, and settings at their starts, so a long name loses its middle."""
    text = " ".join(str(name).splitlines())
    if len(text) > _LONGEST_NAME:
        text = f"{text[:9]}…{text[10 - _LONGEST_NAME :]}"
    return literal(text)


def _legend(axes: Axes, entries: list[tuple[Any, str]], title: str | None) -> None:
    handles, labels = zip(*entries, strict=True)
    axes.legend(handles, labels, title=title, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
