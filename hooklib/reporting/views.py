"""A history as text and as HTML. A long one shows its start and its end."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from hooklib.core.metric_names import is_bookkeeping
from hooklib.core.text import html
from hooklib.core.text.reprs import printable

_HEAD = 5
_TAIL = 10


class Record(Protocol):
    """What views and plots need of a history."""

    rows: list[dict[str, Any]]
    decisions: list[Any]
    stop_reason: str | None
    notes: list[str]
    timings: dict[str, Any]
    summary: dict[str, Any]

    def best(self, metric: str | None = None) -> dict[str, Any]: ...


def columns(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """The counters, the metrics in order of appearance, then the rates."""
    names = {name: None for row in rows for name in row}
    return sorted(names, key=lambda name: {"epoch": -2, "step": -1}.get(name, is_bookkeeping(name)))


def number(value: Any) -> str:
    if value is None:
        return ""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def as_text(history: Record) -> str:
    if not (history.rows or history.decisions or history.summary):
        return "History()"
    table = _table(history)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)).rstrip() for row in table]
    journal = ["..." if decision is None else str(decision) for decision in _shortened(history.decisions)]
    summary = [f"{name}: {number(value)}" for name, value in history.summary.items()]
    timings = [f"{name}: {calls} calls, {seconds} s" for name, calls, seconds in _timings(history)]
    return "\n".join(map(printable, [*lines, *journal, *summary, *timings, *history.notes]))


def as_html(history: Record) -> str:
    header, *rows = _table(history)
    count = "1 row" if len(history.rows) == 1 else f"{len(history.rows)} rows"
    ending = f"; stopped: {history.stop_reason}" if history.stop_reason else ""
    parts = [html.table(header, rows, align="right"), html.note(count + ending), *map(html.note, history.notes)]
    if history.decisions:
        journal = [
            ("...", "", "", "") if d is None else (d.epoch, d.step, html.pill(d.hook), d.summary)
            for d in _shortened(history.decisions)
        ]
        parts.append(html.table(["epoch", "step", "hook", "decision"], journal))
    if history.summary:
        parts.append(html.table(["summary", ""], [(name, number(value)) for name, value in history.summary.items()]))
    if history.timings:
        parts.append(html.table(["hook", "calls", "seconds"], _timings(history), align="right"))
    return html.joined(parts)


def _table(history: Record) -> list[list[str]]:
    names = columns(history.rows)
    shown = _shortened(history.rows)
    header = list(map(printable, names))
    return [header, *(["..." if row is None else number(row.get(name)) for name in names] for row in shown)]


def _timings(history: Record) -> list[tuple[str, int, str]]:
    slowest = sorted(history.timings.items(), key=lambda item: -item[1].seconds)
    return [(name, timing.calls, number(timing.seconds)) for name, timing in slowest]


def _shortened(items: Sequence[Any]) -> list[Any]:
    """With None for what is left out."""
    return list(items) if len(items) <= _HEAD + _TAIL + 1 else [*items[:_HEAD], None, *items[-_TAIL:]]
