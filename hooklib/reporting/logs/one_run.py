"""Telling a table of several runs from that of one. Several must never become one curve."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hooklib.core.metric_names import squeeze
from hooklib.reporting.logs.epochs import Row

_NAMES_A_RUN = re.compile(r"(run|trial|experiment|exp|fold|seed|model|version)(id|name|number)?|name")
_CHART_COLUMN = re.compile(r"(.+) - (.+)__MIN")  # in W&B's export of a chart, each run's metric has this beside it


def names_a_run(column: str) -> bool:
    return bool(_NAMES_A_RUN.fullmatch(squeeze(column)))


def check_labels(rows: Sequence[Row], labels: Mapping[str, Sequence[Any]], source: str) -> None:
    """`labels` are the columns that may tell runs apart: those of text, and those with a name such as `seed`."""
    for column, values in labels.items():
        if _parts_runs(rows, values, column):
            raise _several(source, [f"{column} {value}" for value in dict.fromkeys(values) if value not in ("", None)])


def of_a_chart(names: Sequence[str], source: str) -> list[str | None]:
    """W&B's columns `RUN - METRIC` as `METRIC`. None is for those that only repeat one."""
    matches = list(filter(None, map(_CHART_COLUMN.fullmatch, names)))
    runs = dict.fromkeys(match[1] for match in matches)
    if len(runs) > 1:
        raise _several(source, runs)
    renamed: dict[str, str | None] = {}
    for match in matches:
        column = f"{match[1]} - {match[2]}"
        renamed |= {column: None if match[2] == "_step" else match[2], match[0]: None, f"{column}__MAX": None}
    return [renamed.get(name, name) for name in names]


def _parts_runs(rows: Sequence[Row], values: Sequence[Any], column: str) -> bool:
    """Whether two of its values have a metric at the same places. A time stamp may share one with the next."""
    firsts: dict[Any, tuple[Any, Row]] = {}
    shared: Counter[tuple[Any, ...]] = Counter()
    counted = set()
    for row, value in zip(rows, values, strict=True):
        place = row.get("epoch"), row.get("step")
        if value in ("", None) or not row:
            continue
        first, its_row = firsts.setdefault(place, (value, row))
        if first != value and (place, value) not in counted and row.keys() & its_row.keys() - {"epoch", "step", column}:
            counted.add((place, value))
            shared[first, value] += 1
    recurs = len(set(values)) < len(values)
    return max(shared.values(), default=0) >= (1 if names_a_run(column) and recurs else 2)


def _several(source: str, runs: Collection[str]) -> ValueError:
    names = ", ".join(repr(run[:40]) for run in list(runs)[:5]) + (" and more" if len(runs) > 5 else "")
    return ValueError(f"{source} holds several runs: {names}. Give each by itself, in a list or a dict for compare.")
