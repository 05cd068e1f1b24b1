"""Recorded runs by name, and one metric's curve in each."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from attrs import frozen

from hooklib.core import checks
from hooklib.core.errors import MetricNotFoundError, RefusedError
from hooklib.core.metric_names import read
from hooklib.monitors.vocabulary import Direction
from hooklib.run.history.history import History, Row, judged, recorded

_MOST_RUNS = 100_000
Runs = Mapping[Any, Any] | Iterable[Any]


class NamedRun(NamedTuple):
    name: Any
    source: Any

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """An error inside says which run it is about."""
        subject = f"In the run {self.name!r}"
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) or type(error) in (ValueError, TypeError, RefusedError, MetricNotFoundError):
                renamed = type(error)(f"{subject}: {error}")
                renamed.__notes__ = getattr(error, "__notes__", [])
                raise renamed from error
            error.add_note(subject)
            raise

    def history(self) -> History:
        with self.blamed():
            return recorded(self.source)[0]


@frozen
class Curve:
    """`rows` are those of the history that have the metric."""

    metric: str
    better: Direction
    rows: list[Row]

    @classmethod
    def of(cls, history: History, metric: str | None, mode: Any) -> Curve:
        name, better = judged(history, metric, mode)
        return cls(name, better, [row for row in history.rows if name in row])

    def losses(self) -> list[float]:
        return [as_loss(row[self.metric], self.better) for row in self.rows]


def as_loss(value: float, better: Direction) -> float:
    """The value on a scale where lower is better. One that is not finite is the worst."""
    if not math.isfinite(value):
        return math.inf
    return value if better == "lower" else -value


def check_is_several(subject: str, runs: Any) -> None:
    is_one = isinstance(runs, History | str | os.PathLike) or hasattr(runs, "columns")
    if is_one or not isinstance(runs, Iterable):
        raise TypeError(
            f"{subject} takes a list of runs, or a mapping from names to runs, not one {type(runs).__name__}. "
            "For the logs in a folder, give sorted(Path(folder).glob(...))."
        )


def named(runs: Runs) -> list[NamedRun]:
    """In a list, a file is called by its path, and any other run by its place."""
    if isinstance(runs, Mapping):
        return [NamedRun(name, source) for name, source in runs.items()]
    return [
        NamedRun(os.fspath(source) if isinstance(source, str | os.PathLike) else f"run {number}", source)
        for number, source in enumerate(checks.listed("The iterator of runs", runs, _MOST_RUNS), start=1)
    ]


def at_least_one(subject: str, runs: Runs) -> list[NamedRun]:
    check_is_several(subject, runs)
    if found := named(runs):
        return found
    raise ValueError(f"{subject} was given no runs. Give at least one history or log.")


def check_is_one_metric(metrics: Mapping[Any, str]) -> None:
    """`metrics` has, by run, the column that it is judged by."""
    first_runs: dict[Any, str] = {}
    for run, name in metrics.items():
        first_runs.setdefault(read(name).meaning, f"{name} in {run!r}")
    if len(first_runs) > 1:
        raise ValueError(
            f"The runs would be judged by different metrics: {', '.join(first_runs.values())}. "
            "Name one that they all have."
        )
