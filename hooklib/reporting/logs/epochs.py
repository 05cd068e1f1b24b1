"""Giving each recorded row its epoch, counted from 1."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from hooklib.core.metric_names import is_validation, words_of

Row = dict[str, Any]
Place = Callable[[int], str]  # says where the row with this index stands in its source


class RowNumber(int):
    """Stands for the epoch in a log that counts only steps."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def numbered(rows: list[Row], place: Place) -> list[Row]:
    """The rows that are not empty. Without any epoch, each row is one."""
    kept = {index: row for index, row in enumerate(rows) if row}
    for index, row in kept.items():
        _check_counters(row, index, place)
    named = {index: row for index, row in kept.items() if "epoch" in row}
    if named:
        _count_from_one(named, place)
        _fill_gaps(list(kept.values()))
    _check_steps_go_on(kept, place)
    if not named:
        for number, row in enumerate(kept.values(), start=1):
            row["epoch"] = RowNumber(number) if "step" in row else number
    return list(kept.values())


def _check_counters(row: Row, index: int, place: Place) -> None:
    for name in ("epoch", "step"):
        value = row.get(name, 0)
        if not 0 <= value < math.inf or (name == "step" and value % 1):
            raise ValueError(f"{place(index)}, column {name!r}: {value!r} is not a count. Correct it.")
    if "step" in row:
        row["step"] = int(row["step"])


def _check_steps_go_on(rows: dict[int, Row], place: Place) -> None:
    """Steps may count from each epoch's start, and each metric's by themselves."""
    last: dict[str, Row] = {}
    for index, row in rows.items():
        for name in row.keys() - {"epoch", "step"} if "step" in row else ():
            before = last.get(name, row)
            if row["step"] < before["step"] and row.get("epoch") == before.get("epoch"):
                raise ValueError(
                    f"{place(index)}, column 'step': the steps go back, from {before['step']} to {row['step']}. "
                    "Give one run at a time, in order, and each stretch of it once."
                )
            last[name] = row


def _count_from_one(rows: dict[int, Row], place: Place) -> None:
    """Fractions round up. Epochs that start again while the steps go on are those of a resumed run."""
    recorded = [row["epoch"] for row in rows.values()]
    shift = 1 if min(recorded) == 0 and not any(epoch % 1 for epoch in recorded) else 0
    offset = 0.0
    reached = 0.0
    last_step = math.inf
    for index, row in rows.items():
        epoch = row["epoch"] + shift
        if _rounded_up(epoch + offset) < _rounded_up(reached):
            if row.get("step", -1) <= last_step:
                raise ValueError(
                    f"{place(index)}, column 'epoch': the epochs go back, from {reached - offset - shift:g} to "
                    f"{row['epoch']:g}. Give one run at a time, in order."
                )
            offset = reached
        reached = epoch + offset
        row["epoch"] = _rounded_up(reached)
        last_step = row.get("step", last_step)


def _rounded_up(epoch: float) -> int:
    return max(math.ceil(epoch - 1e-9), 1)


def _fill_gaps(rows: list[Row]) -> None:
    """A row without an epoch belongs to the next one that is named, unless it validates the one before."""
    following: list[Row | None] = []
    upcoming = None
    for row in reversed(rows):
        following.append(upcoming)
        upcoming = row if "epoch" in row else upcoming
    validation_comes_first = "epoch" not in rows[0] and "epoch" in rows[-1]
    before: Row | None = None
    for row, after in zip(rows, reversed(following), strict=True):
        if "epoch" in row:
            before = row
        elif before and (after is None or _looks_back(row, before, after, validation_comes_first)):
            row["epoch"] = before["epoch"]
            if row.get("step", math.inf) < before.get("step", 0):
                row["step"] = before["step"]  # MMEngine gives the epoch there
        elif after:
            row["epoch"] = after["epoch"]
            before = None  # so that the epochs never go back


def _looks_back(row: Row, before: Row, after: Row, validation_comes_first: bool) -> bool:
    names = row.keys() - {"step"}
    if all("lr" in words_of(name) for name in names):  # Lightning logs the rate as an epoch begins
        return False
    if "step" in row and row["step"] <= before.get("step", -1):
        return True
    if "step" in row and row["step"] == after.get("step"):
        return False
    return any(map(is_validation, names)) and not validation_comes_first
