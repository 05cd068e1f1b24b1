"""Bringing recorded values into the shape of a history: flat rows of numbers, with epochs from 1."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hooklib.core.errors import warn
from hooklib.core.metrics import is_bookkeeping, squeeze

Row = dict[str, Any]
Place = Callable[[int], str]  # says where the row with this index stands in its source
_COUNTERS = {"epoch": "epoch", "epochs": "epoch", "step": "step", "steps": "step", "globalstep": "step"}


def from_memory(source: Any, place: Place = lambda index: f"Row {index + 1}") -> list[Row]:
    """The rows of a list of rows, a dict of columns or a DataFrame."""
    if hasattr(source, "to_dict") and hasattr(source, "columns"):
        source = _frame_columns(source)
    if isinstance(source, Mapping):
        source = _transposed(source)
    if not isinstance(source, Iterable):
        raise TypeError(
            f"Rows come from a History, a list of dicts, a dict of columns, a DataFrame or a path, not {source!r}."
        )
    return numbered(_numeric(list(source), place), place)


def numbered(rows: list[Row], place: Place) -> list[Row]:
    """Give each row its epoch: counted from 1, rounded up, or else the row's own number."""
    kept = [(index, row) for index, row in enumerate(rows) if row]
    epochs = [row["epoch"] for _, row in kept if "epoch" in row]
    for index, row in kept:
        for name in ("epoch", "step"):
            value = row.get(name, 0)
            if not 0 <= value < math.inf or (name == "step" and value % 1):
                raise ValueError(f"{place(index)}, column {name!r}: {value!r} is not a count. Correct it.")
    shift = 1 if epochs and min(epochs) == 0 and not any(epoch % 1 for epoch in epochs) else 0
    upcoming = 0  # a row without an epoch belongs to the next one that is named
    previous = 0
    for count, (index, row) in enumerate(kept, start=1):
        epoch = max(math.ceil(epochs[min(upcoming, len(epochs) - 1)] - 1e-9) + shift, 1) if epochs else count
        if "epoch" in row:
            upcoming += 1
        if epoch < previous:
            raise ValueError(
                f"{place(index)}, column 'epoch': the epochs go back, from {previous - shift} to {epoch - shift}. "
                "Give one run at a time, in order."
            )
        row["epoch"] = previous = epoch
        if "step" in row:
            row["step"] = int(row["step"])
    return [row for _, row in kept]


def joined(rows: list[Row]) -> list[Row]:
    """One row for each moment, where a logger has spread it over several."""
    result: list[Row] = []
    for row in rows:
        last = result[-1] if result else {}
        same_moment = last.get("epoch") == row["epoch"] and last.get("step") == row.get("step")
        if same_moment and last.keys() & row.keys() <= {"epoch", "step"}:
            last.update(row)
        else:
            result.append(row)
    return result


def column_name(name: Any) -> str:
    return _column_name(str(name))


def with_plain_names(rows: list[Row]) -> list[Row]:
    """Names in lower case, with underscores for their spaces."""
    names = {name: re.sub(r"[\s_]+", "_", name).lower() for name in {name for row in rows for name in row}}
    if len(set(names.values())) < len(names):
        twins = sorted(name for name in names if list(names.values()).count(names[name]) > 1)
        raise ValueError(f"The columns {twins} differ only in case or spacing. Rename or remove one.")
    if all(name == plain for name, plain in names.items()):
        return rows
    return [{names[name]: value for name, value in row.items()} for row in rows]


@functools.lru_cache(maxsize=4096)
def _column_name(name: str) -> str:
    return _COUNTERS.get(squeeze(name), name.strip())


def _numeric(rows: list[Any], place: Place) -> list[Row]:
    """Fields that never hold a number are left out. Text among numbers is an error."""
    result: list[Row] = []
    texts: dict[str, str] = {}
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise TypeError(f"{place(index)} is {row!r}, but a row maps names to numbers: {{'val_loss': 0.3}}.")
        result.append(numbers := {})
        for key, value in row.items():
            if value is None:
                continue
            try:
                numbers[column_name(key)] = float(value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                problem = f"{place(index)}, column {key!r}: {str(value)[:40]!r} is not a number."
                texts.setdefault(column_name(key), problem)
    for name, problem in texts.items():
        report_text(problem, among_numbers=any(name in row for row in result))
    return result


def report_text(problem: str, among_numbers: bool) -> None:
    if among_numbers:
        raise ValueError(f"{problem} Correct it, or leave the cell empty.")
    warn(f"{problem} The column has none, and is left out.")


def _transposed(columns: Mapping[Any, Any]) -> list[Row]:
    for name, values in columns.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"The column {name!r} must be a list of numbers, not {values!r}.")
    lists = {name: list(values) for name, values in columns.items()}
    lengths = {name: len(values) for name, values in lists.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns differ in length: {lengths}. Put None where a row has no value.")
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def _frame_columns(frame: Any) -> dict[Any, list[Any]]:
    """A frame writes a missing value as NaN. Only a lone or a once complete metric's NaN is taken as real."""
    if any(column_name(name) in _COUNTERS for name in frame.index.names):
        frame = frame.reset_index()
    epochs = [frame[name] for name in frame.columns if column_name(name) == "epoch"]
    one_row_an_epoch = not epochs or epochs[0].is_unique
    metrics = [name for name in frame.columns if not is_bookkeeping(column_name(name))]
    columns = {}
    for name in frame.columns:
        missing = frame[name].isna()
        diverged = one_row_an_epoch and missing.is_monotonic_increasing and not missing.all()
        gap = math.nan if name in metrics and (diverged or len(metrics) == 1) else None
        columns[name] = [gap if absent else value for value, absent in zip(frame[name], missing, strict=True)]
    return columns
