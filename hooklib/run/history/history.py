"""`History`: the rows of a run, and its journal."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from attrs import asdict, define, field

from hooklib.core.errors import require
from hooklib.core.metric_names import is_bookkeeping, look_up
from hooklib.core.metrics import not_reported
from hooklib.monitors.choice import doubtful, find_metric, passed_over
from hooklib.monitors.vocabulary import Direction, Mode, direction_of, stated_direction
from hooklib.reporting import plots, views
from hooklib.reporting.logs import records
from hooklib.run.history import stored
from hooklib.run.history.journal import Decision, dump_decision, load_decision

if TYPE_CHECKING:
    from matplotlib.axes import Axes
Row = dict[str, Any]


@define
class Timing:
    """How often a hook was called, and for how long in all."""

    calls: int = 0
    seconds: float = 0.0


@define(repr=False, getstate_setstate=False)
class History:
    """What a run reported and decided.

    Args:
        rows: Flat dicts with `epoch`, `step`, the metrics and the learning rates.
        decisions: The journal: a `Decision` for each directive.
        stop_reason: Why a hook stopped the run, if one did.
        notes: What a reader should know, such as the limits of a replay.
        timings: With `Trainer(profile=True)`, each hook's `calls` and `seconds` by its name.
        summary: What belongs to the whole run, such as test scores and settings. It is yours to fill.

    >>> history = hl.replay([hl.EarlyStopping(patience=1)], {"val_loss": [0.9, 0.5, 0.7, 0.4]}, lr=0.1)
    >>> history["val_loss"], history.best("val_loss")["epoch"]
    ([0.9, 0.5, 0.7], 2)
    >>> history
    epoch  step  val_loss   lr
        1     0       0.9  0.1
        2     0       0.5  0.1
        3     0       0.7  0.1
    epoch 3  EarlyStopping  stop: val_loss has not improved on 0.5 (epoch 2) for 1 check
    """

    rows: list[Row] = field(factory=list)
    decisions: list[Decision] = field(factory=list)
    stop_reason: str | None = None
    notes: list[str] = field(factory=list)
    timings: dict[str, Timing] = field(factory=dict, eq=False)
    summary: dict[str, Any] = field(factory=dict)

    @property
    def columns(self) -> list[str]:
        """The names in the rows: the counters, the metrics in order of appearance, then the rates."""
        return views.columns(self.rows)

    def __getitem__(self, name: str) -> list[Any]:
        """The values that were reported under this name."""
        if not isinstance(name, str):
            raise TypeError(f"A history is indexed by name, as in history['val_loss']. For a row, use .rows[{name!r}].")
        found = self._column(name)
        return [row[found] for row in self.rows if found in row]

    def curve(self, metric: str, *, by: str = "step") -> tuple[list[Any], list[Any]]:
        """The steps of the rows that have `metric`, and its values there. With `by="epoch"`, their epochs.

        Any other column will do for `by`, such as the `seconds` of `Throughput`.
        """
        names = [self._column(by), self._column(metric)]
        rows = [row for row in self.rows if all(name in row for name in names)]
        return [row[names[0]] for row in rows], [row[names[1]] for row in rows]

    def _column(self, name: str) -> str:
        columns = self.columns
        found = look_up(name, columns)
        if found is None:
            raise not_reported("The history is asked for", name, columns)
        return found

    def __contains__(self, name: object) -> bool:
        return look_up(str(name), self.columns) is not None

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def best(self, metric: str | None = None, *, mode: Mode | None = None) -> Row:
        """The first row with the best finite value.

        Args:
            metric: The metric's name. By default, the validation loss.
            mode: "min" or "max", for a metric whose name does not say which is better.
        """
        name, better = judged(self, metric, mode)
        finite = [row for row in self.rows if math.isfinite(row.get(name, math.nan))]
        if not finite:
            raise ValueError(f"{name} has no finite value, so there is no best row.")
        return (max if better == "higher" else min)(finite, key=lambda row: row[name])

    def plot(self, *metrics: str, ax: Axes | None = None, label: str | None = None, log: bool = False) -> Axes:
        """Draw metrics and the real rate, with the best value and the decisions. Returns the first axes.

        Metrics of different kinds get panels of their own, and the rate a strip below them.

        Args:
            metrics: The names of those to draw. By default, the losses.
            ax: The matplotlib axes to draw all of it on, in place of a new figure. Several histories can share them.
            label: What the legend calls this history.
            log: Whether the metrics and the rate go on a logarithmic scale.
        """
        return plots.draw(self, metrics, ax, label, log)

    def to_pandas(self) -> Any:
        """The rows as a DataFrame."""
        return require("pandas", "pandas", "History.to_pandas").DataFrame(self.rows, columns=self.columns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file at `path`: everything if it ends in `.json`, and the rows alone if it ends in `.csv`."""
        stored.save(dump_history(self), path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> History:
        """Read the file at `path`: what `save` wrote, or the rows of another tool's log."""
        history, _ = stored.load(path, load_history)
        return history

    def __repr__(self) -> str:
        return views.as_text(self)

    def _repr_html_(self) -> str:
        return views.as_html(self)

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in {"summary": {}, **state}.items():  # earlier releases' pickles have none
            setattr(self, name, value)


def judged(history: History, metric: str | None, mode: Mode | None) -> tuple[str, Direction]:
    """The column that a monitor would take for `metric`, and which way it is better."""
    names = [name for name in history.columns if not is_bookkeeping(name)]
    name = find_metric(metric, names)
    if name is None:
        raise not_reported("The history is asked for", metric or "val_loss", names)
    if metric is None and (others := passed_over(name, names)):
        raise doubtful("The history", name, others)
    better = stated_direction("auto", mode) or direction_of(name)
    if better is None:
        raise ValueError(f"It is not known which way {name} is better. Give mode='min' or mode='max'.")
    return name, better


def dump_history(history: History) -> dict[str, Any]:
    return {
        "rows": [dict(row) for row in history.rows],
        "decisions": list(map(dump_decision, history.decisions)),
        "stop_reason": history.stop_reason,
        "notes": list(history.notes),
        "timings": {name: [timing.calls, timing.seconds] for name, timing in history.timings.items()},
        "summary": stored.plain_summary(history.summary),
    }


def load_history(data: Mapping[str, Any]) -> History:
    return History(
        [dict(row) for row in data["rows"]],
        list(map(load_decision, data["decisions"])),
        data["stop_reason"],
        list(data["notes"]),
        {name: Timing(*values) for name, values in data["timings"].items()},
        dict(data.get("summary", {})),
    )


def recorded(source: Any) -> tuple[History, bool]:
    """The source as a history, and whether hooklib recorded it."""
    if isinstance(source, History):
        return source, True
    if not isinstance(source, str | os.PathLike):
        return History(records.from_memory(source)), False
    history, is_own = stored.load(source, load_history)
    return history if is_own else History(records.with_plain_names(history.rows)), is_own
