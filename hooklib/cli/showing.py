"""What the command prints: plain text that fits the terminal, or JSON."""

from __future__ import annotations

import json
import math
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from hooklib.backend import trees
from hooklib.cli.sources import Source
from hooklib.comparing.table import Table
from hooklib.core.metric_names import is_bookkeeping
from hooklib.core.text.reprs import printable
from hooklib.reporting.views import number
from hooklib.run.history.history import History
from hooklib.run.history.stored import plain_summary

_JOURNAL = 10  # the latest entries
_CHECKPOINTS = 5


def as_json(source: Source) -> str:
    """A value that is not finite is null."""
    history = source.history
    journal = [
        {"epoch": entry.epoch, "step": entry.step, "hook": entry.hook, "decision": entry.summary}
        for entry in history.decisions
    ]
    content = {
        "live": source.state == "live",
        "state": source.state,
        "epoch": source.epoch,
        "step": source.step,
        "lr": source.lr,
        "metrics": _latest(history),
        "best": _best(history),
        "stop_reason": history.stop_reason,
        "summary": plain_summary(history.summary),
        "journal": journal,
        "checkpoints": source.checkpoints,
    }
    finite = trees.tree_map(lambda leaf: None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf, content)
    return json.dumps(finite, indent=1)


def as_text(name: str, source: Source) -> str:
    history = source.history
    place = [f"epoch {source.epoch}", f"step {source.step}" * bool(source.step)]
    rate = "" if source.lr is None else f"lr {number(source.lr)}"
    head = [wrapped(f"{name}: {', '.join(filter(None, [source.state, *place, rate]))}")]
    head += [wrapped(f"stopped: {history.stop_reason}")] if history.stop_reason else []
    best = _best(history)
    metrics = [
        [metric, value, *(best.get(metric, {}).get(key) for key in ("value", "epoch", "step"))]
        for metric, value in _latest(history).items()
    ]
    sections = [
        head,
        _table(["metric", "latest", "best", "epoch", "step"], metrics) if metrics else ["No rows yet."],
        _listed("summary", [f"{key}: {number(value)}" for key, value in history.summary.items()]),
        _listed("journal", map(str, history.decisions[-_JOURNAL:]), len(history.decisions) - _JOURNAL),
        _listed("checkpoints", source.checkpoints[:_CHECKPOINTS][::-1], len(source.checkpoints) - _CHECKPOINTS),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def comparison(table: Table) -> str:
    columns = ["run", "best", "epoch", "step", "last"]
    lines = _table(columns, [[row[name] for name in columns] for row in table])
    for row in table:
        rest = [f"{name}: {number(value)}" for name, value in row.items() if name not in columns and value is not None]
        lines += ["", *_listed(row["run"], rest)] if rest else []
    return "\n".join(lines)


def wrapped(text: str, indent: str = "") -> str:
    options: dict[str, Any] = {"initial_indent": indent, "subsequent_indent": f"{indent}    "}
    return textwrap.fill(printable(text), _width(), break_on_hyphens=False, **options)


def _width() -> int:
    return max(shutil.get_terminal_size().columns, 60)


def _latest(history: History) -> dict[str, float]:
    return {name: value for row in history.rows for name, value in row.items() if not is_bookkeeping(name)}


def _best(history: History) -> dict[str, dict[str, Any]]:
    """Of the metrics whose direction is known."""
    found = {}
    for name in _latest(history):
        try:
            row = history.best(name)
        except ValueError:
            continue
        found[name] = {"value": row[name], "epoch": row.get("epoch"), "step": row.get("step") or None}
    return found


def _listed(title: str, entries: Iterable[str], left_out: int = 0) -> list[str]:
    lines = [wrapped(entry, "  ") for entry in entries]
    earlier = [f"  ({left_out} earlier)"] if left_out > 0 else []
    return [wrapped(title), *earlier, *lines] if lines else []


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[str]:
    """A name that does not fit its column gets a line of its own."""
    cells = [list(header), *([printable(number(cell)) for cell in row] for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    first = min(first, _width() - sum(width + 2 for width in widths))
    lines = []
    for name, *values in cells:
        if len(name) > first:
            lines.append(wrapped(name))
            name = ""
        lines.append("  ".join([name.ljust(first), *map(str.rjust, values, widths)]).rstrip())
    return lines
