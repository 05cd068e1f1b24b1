"""Bringing recorded values into the shape of a history: flat rows of numbers, with epochs from 1."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from hooklib.core import checks
from hooklib.core.errors import warn
from hooklib.core.metric_names import is_bookkeeping, read, squeeze, words_of
from hooklib.monitors.choice import is_held_out
from hooklib.monitors.vocabulary import direction_of, measures_the_model
from hooklib.reporting.logs import one_run
from hooklib.reporting.logs.epochs import Place, Row, numbered

MAX_ROWS = 5_000_000
_MOST_FROM_AN_ITERATOR = 1_000_000
_COUNTERS = {"epoch": "epoch", "epochs": "epoch"} | dict.fromkeys(
    ["step", "steps", "globalstep", "currentsteps"], "step"
)


def from_memory(source: Any, place: Place = lambda index: f"Row {index + 1}") -> list[Row]:
    """The rows of a list of rows, a dict of columns or a DataFrame."""
    if hasattr(source, "log_history"):
        source = {"log_history": source.log_history}
    if isinstance(source, Mapping) and "log_history" in source:
        return _of_transformers(source["log_history"], place)
    if hasattr(source, "to_dict") and hasattr(source, "columns"):
        source = _frame_columns(source)
    if isinstance(source, Mapping):
        source = _rows_of(source)
    if not isinstance(source, Iterable):
        raise TypeError(
            f"Rows come from a History, a list of dicts, a dict of columns, a DataFrame or a path, not {source!r}."
        )
    rows = checks.listed("The iterator of rows", source, _MOST_FROM_AN_ITERATOR)
    if any(map(_is_of_transformers, rows)):
        return _of_transformers(rows, place)
    return numbered(_numeric(rows, place), place)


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


def counter_of(name: Any) -> str | None:
    """ "epoch" or "step", if this is one of their spellings."""
    return _COUNTERS.get(squeeze(str(name)))


def column_names(names: Iterable[Any], source: str) -> tuple[str | None, ...]:
    """The counters get their own names. Beside a column `step`, `steps` is a metric like any other."""
    return _column_names(tuple(str(name).strip() for name in names), source)


def is_known(name: str) -> bool:
    """Whether the name alone says that the column holds numbers."""
    is_rate = "lr" in words_of(name) or squeeze(name) == "learningrate"
    return is_bookkeeping(name) or is_rate or direction_of(name) is not None


def with_plain_names(rows: list[Row]) -> list[Row]:
    """Names in lower case, with underscores for their spaces."""
    names = {name: _plain(name) for name in {name for row in rows for name in row}}
    if len(set(names.values())) < len(names):
        counts = Counter(names.values())
        twins = sorted(name for name in names if counts[names[name]] > 1)
        raise ValueError(f"The columns {twins} differ only in case or spacing. Rename or remove one.")
    if all(name == plain for name, plain in names.items()):
        return rows
    return [{names[name]: value for name, value in row.items()} for row in rows]


def check_is_text(problem: str, name: str, texts: int, numbers: int) -> None:
    """Text in a column of numbers is an error. In a column of text, some may look like numbers."""
    if name in ("epoch", "step") or (numbers and (is_known(name) or numbers > texts)):
        raise ValueError(f"{problem} Correct it, or leave the cell empty.")


def leave_out(problems: Mapping[str, str], numeric: Iterable[str]) -> None:
    """These columns are text. That must not leave a training metric to stand in for the held-out one."""
    has_a_held_out_metric = bool(problems) and any(is_held_out(name) and measures_the_model(name) for name in numeric)
    for name, problem in problems.items():
        if is_held_out(name) and direction_of(name) and not has_a_held_out_metric:
            raise ValueError(f"{problem} Correct that column, or remove it.")
    for problem in problems.values():
        warn(f"{problem} The column is taken for text, and is left out.")


def _is_of_transformers(entry: Any) -> bool:
    """Whether only its `log_history` has entries like this."""
    if not isinstance(entry, Mapping) or "step" not in entry or "epoch" not in entry:
        return False
    is_of_training = entry.keys() == {"loss", "grad_norm", "learning_rate", "epoch", "step"}
    return "train_runtime" in entry or "eval_runtime" in entry or (is_of_training and type(entry["epoch"]) is float)


def _of_transformers(entries: Iterable[Row], place: Place) -> list[Row]:
    """Without the closing summary and an evaluation before training."""
    rows = [
        {"train_loss" if name == "loss" else name: value for name, value in entry.items() if value is not None}
        if entry.get("train_runtime") is None and entry.get("step") != 0
        else {}
        for entry in entries
    ]
    return joined(numbered(_numeric(rows, place), place))


def _plain(name: str) -> str:
    plain = re.sub(r"[\s_]+", "_", name).lower()
    reads_the_same = read(plain).meaning == read(name).meaning and direction_of(plain) == direction_of(name)
    return plain if reads_the_same else "_".join(words_of(name))  # its capitals had parted its words


@functools.lru_cache(maxsize=4096)
def _column_names(names: tuple[str, ...], source: str) -> tuple[str | None, ...]:
    squeezed = {squeeze(name) for name in names}

    def renamed(name: str) -> str:
        counter = counter_of(name)
        return counter if counter and (squeeze(name) == counter or counter not in squeezed) else name

    return tuple(one_run.of_a_chart(list(map(renamed, names)), source))


def _numeric(rows: list[Any], place: Place) -> list[Row]:
    result: list[Row] = []
    texts: Counter[str] = Counter()
    quoted: Counter[str] = Counter()  # numbers that came as text
    problems: dict[str, str] = {}
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise TypeError(f"{place(index)} is {row!r}, but a row maps names to numbers: {{'val_loss': 0.3}}.")
        result.append(numbers := {})
        for name, (key, value) in zip(column_names(row, "The source"), row.items(), strict=True):
            if value is None or name is None:
                continue
            try:
                numbers[name] = float(value)
                if isinstance(value, str):
                    quoted[name] += 1
            except (TypeError, ValueError, RuntimeError, OverflowError):
                texts[name] += 1
                problems.setdefault(name, f"{place(index)}, column {key!r}: {str(value)[:40]!r} is not a number.")
    for name, problem in problems.items():
        holding = [row for row in result if name in row]
        if holding:
            check_is_text(problem, name, texts[name] + quoted[name], len(holding))
        for row in holding:
            del row[name]
    names = {name for row in result for name in row}
    labels = {name: _labels(rows, name) for name in [*problems, *filter(one_run.names_a_run, names)]}
    one_run.check_labels(result, labels, "The source")
    leave_out(problems, names)
    return result


def _labels(rows: list[Any], name: str) -> list[Any]:
    return [value if isinstance(value := row.get(name), str | int | float) else None for row in rows]


def _rows_of(table: Mapping[Any, Any]) -> list[Any]:
    """From a dict of columns, or any layout of a DataFrame's `to_dict` and `to_json`."""
    if table.keys() == {"schema", "data"}:
        return [{name: value for name, value in row.items() if name != "index"} for row in table["data"]]
    if {"columns", "data"} <= table.keys() <= {"columns", "data", "index"}:
        return [dict(zip(table["columns"], values, strict=True)) for values in table["data"]]
    if not table or not all(isinstance(values, Mapping) for values in table.values()):
        return _transposed(table)
    if all(str(key).isdigit() for key in table):
        return list(table.values())
    index = dict.fromkeys(key for column in table.values() for key in column)
    return [{name: column.get(key) for name, column in table.items()} for key in index]


def _transposed(columns: Mapping[Any, Any]) -> list[Row]:
    for name, values in columns.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"The column {name!r} must be a list of numbers, not {values!r}.")
    lists = {name: checks.listed(f"The column {name!r}", columns[name], _MOST_FROM_AN_ITERATOR) for name in columns}
    lengths = {name: len(values) for name, values in lists.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns differ in length: {lengths}. Put None where a row has no value.")
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def _frame_columns(frame: Any) -> dict[Any, list[Any]]:
    """A frame writes a missing value as NaN. Only a lone or a once complete metric's NaN is taken as real."""
    if any(map(counter_of, frame.index.names)):
        frame = frame.reset_index()
    epochs = [frame[name] for name in frame.columns if counter_of(name) == "epoch"]
    one_row_an_epoch = not epochs or epochs[0].is_unique
    metrics = [name for name in frame.columns if not is_bookkeeping(counter_of(name) or str(name).strip())]
    columns = {}
    for name in frame.columns:
        missing = frame[name].isna()
        diverged = one_row_an_epoch and missing.is_monotonic_increasing and not missing.all()
        gap = math.nan if name in metrics and (diverged or len(metrics) == 1) else None
        columns[name] = [gap if absent else value for value, absent in zip(frame[name], missing, strict=True)]
    return columns
