"""Hooks that write each row somewhere."""

from __future__ import annotations

import copy
import csv
import io
import itertools
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hooklib.backend.stores import Url, location
from hooklib.core import checks
from hooklib.core.errors import require, warn
from hooklib.core.events import ModelReady, RunCompleted, TrainingEvent
from hooklib.core.hooks.hook import TrainerHook
from hooklib.core.text import writing
from hooklib.core.text.reprs import printable, show_call
from hooklib.core.transformers.routing import on
from hooklib.reporting import trackers, views
from hooklib.reporting.mirror import Mirror
from hooklib.reporting.reporter import Reporter

_LARGEST_UPLOAD = 2**18  # bytes of an event file in a store, after which the next begins


class CSVLogger(Reporter):
    """Writes each row to a CSV file. A resumed run rewrites it from its checkpoint, so no row repeats.

    Args:
        path: The file. One that another run has left there is kept under a numbered name.

    >>> _ = hl.replay([CSVLogger("log.csv")], [{"loss": 0.5}, {"loss": 0.4, "val_loss": 0.6}])
    >>> print(open("log.csv").read())
    epoch,step,loss,val_loss,lr
    1,0,0.5,,1.0
    2,0,0.4,0.6,1.0
    """

    _rows: list[dict[str, Any]]
    _columns: dict[str, None]

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = checks.local_path("CSVLogger's path", path)
        self.parameters = {"path": str(path)}
        self.reset()

    def _report(self, row: dict[str, Any], event: TrainingEvent) -> None:
        if self._columns and self._columns.keys() >= row.keys() and self.path.exists():
            writing.append_to_file(self.path, writing.as_csv([row], list(self._columns), header=False))
        else:
            self._rewrite([*self._rows, row])
        self._rows.append(row)

    @on(ModelReady)
    def _check_path(self, event: ModelReady) -> None:
        self._remember_run(event)
        if self._should_write(event):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.is_dir() or not os.access(self.path.parent, os.W_OK):
                raise ValueError(f"CSVLogger cannot write the file {self.path}. Choose another path.")

    @on(RunCompleted)
    def _catch_up(self, event: RunCompleted) -> None:
        if self._rows and not self._columns and self._should_write(event):
            self._rewrite(self._rows)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": list(self._rows)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rows = list(state["rows"])
        self._columns = {}

    def reset(self) -> None:
        self._rows = []
        self._columns = {}  # of the file, once it is known to hold just these rows

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        if not self._columns:
            self._make_way()
        columns = views.columns(rows)
        writing.replace_file(self.path, writing.as_csv(rows, columns))
        self._columns = dict.fromkeys(columns)

    def _is_this_runs(self) -> bool:
        """Whether the file and the resumed run agree, as far as both go. A torn last one is ignored."""
        text = self.path.read_text(encoding="utf-8", errors="replace")
        theirs = _cells(text[: text.rfind("\n") + 1])
        ours = _cells(writing.as_csv(self._rows, views.columns(self._rows)))
        return bool(theirs and ours) and all(a == b for a, b in zip(theirs, ours, strict=False))

    def _make_way(self) -> None:
        if self.path.exists() and self.path.stat().st_size and not (self._rows and self._is_this_runs()):
            numbered = (self.path.with_stem(f"{self.path.stem}.{number}") for number in itertools.count(1))
            kept = self.path.rename(next(path for path in numbered if not path.exists()))
            warn(f"{self.path} was there already, and is kept as {kept.name}.")


def _cells(text: str) -> list[dict[str, str]]:
    """Each row's filled cells by column. What is no CSV has no rows."""
    try:
        return [{name: cell for name, cell in row.items() if cell} for row in csv.DictReader(io.StringIO(text))]
    except csv.Error:
        return []


class TensorBoardLogger(Reporter):
    """Writes each value as a scalar, by step. TensorBoard hides what a killed run wrote after its checkpoint.

    Args:
        log_dir: The folder for the event files, or its URL.

    >>> _ = hl.replay([TensorBoardLogger("runs")], {"loss": [0.5, 0.4]})
    """

    _writer: Any = None
    _mirror: Mirror | None = None
    _last_file = ""  # which a mirror may no longer hold
    _last: int

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        require("tensorboard", "tensorboard", "TensorBoardLogger")
        self.log_dir = location("TensorBoardLogger's log_dir", log_dir)
        self.parameters = {"log_dir": str(log_dir)}
        self.reset()

    @on(ModelReady)
    def _reach_the_store(self, event: ModelReady) -> None:
        if isinstance(self.log_dir, Url) and self._should_write(event):
            self.log_dir.try_a_write()
            self._last_file = _last_event_file(self.log_dir)

    def _open(self) -> None:
        if isinstance(self.log_dir, Url):
            self._mirror = self._mirror or Mirror(self.log_dir)
        if self._writer is None:
            self._start_a_file(self._mirror.folder if self._mirror else Path(self.log_dir))

    def _start_a_file(self, folder: Path) -> None:
        """TensorBoard reads files by name. Within one second, a process's 10th comes before its 9th."""
        writers = require("torch.utils.tensorboard", "tensorboard", "TensorBoardLogger")
        earlier = max(self._last_file, _last_event_file(folder))
        self._writer = writers.SummaryWriter(str(folder), purge_step=self._last + 1)
        if _last_event_file(folder) <= earlier:
            self._writer.close()
            time.sleep(1)
            self._writer = writers.SummaryWriter(str(folder), purge_step=self._last + 1)
        self._last_file = _last_event_file(folder)

    def _report(self, row: dict[str, Any], event: TrainingEvent) -> None:
        self._open()
        self._last = _x_value(event)
        for name in row.keys() - {"step"}:
            self._writer.add_scalar(printable(name), row[name], self._last)
        self._writer.flush()
        if self._mirror and self._mirror.update() > _LARGEST_UPLOAD:
            self._writer.close()
            self._writer = None
            self._mirror.update(is_complete=True)

    @on(RunCompleted)
    def _close(self, event: RunCompleted) -> None:
        self.load_state_dict(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {"last": self._last}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None
        self._last = state["last"]
        mirror, self._mirror = self._mirror, None
        if mirror:
            mirror.close()

    def reset(self) -> None:
        self.load_state_dict({"last": -1})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_writer": None, "_mirror": None}


def _last_event_file(folder: Path | Url) -> str:
    names = [file.name for file in folder.iterdir()] if folder.is_dir() else []
    return max((name for name in names if name.startswith("events.out.tfevents.")), default="")


class _LogTo(Reporter):
    _passes_step = True
    _send: trackers.Send | None = None
    _run: object = None  # stands for the run that `_send` was made for

    def __init__(self, function: Callable[..., Any], passes_step: bool) -> None:
        self.function = function
        self.base_hook_name = "log_to"
        self._passes_step = passes_step

    def __repr__(self) -> str:
        return show_call("log_to", self.function, **({} if self._passes_step else {"step": False}))

    def _report(self, row: dict[str, Any], event: TrainingEvent) -> None:
        if not self._passes_step:
            self.function(row)
            return
        if self._send is None or self._run is not event.access.extra:
            self._send = trackers.sender_for(self.function, list(event.access.history or ())[:-1])
            self._run = event.access.extra
        self._send({name: value for name, value in row.items() if name != "step"}, _x_value(event))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_send": None, "_run": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> _LogTo:
        return copy.copy(self)  # the function may be a method of a client that cannot be copied


def log_to(f: Callable[..., Any], *, step: bool = True) -> TrainerHook:
    """The hook that hands each row to a function.

    Args:
        f: It is called as `f(row, step=step)`, which fits `wandb.log` and `mlflow.log_metrics`.
        step: If false, it is called as `f(row)`, with the step in the row.

    >>> _ = hl.replay([log_to(lambda row, step: print(step, row))], {"loss": [0.5], "step": [10]})
    10 {'epoch': 1, 'loss': 0.5, 'lr': 1.0}
    """
    checks.function("log_to's argument", f)
    return _LogTo(f, step)


def _x_value(event: TrainingEvent) -> int:
    """The step, or the epoch in a run that counts no steps."""
    counts_steps = event.optimizer is not None and event.access.counts_steps
    return event.step if counts_steps else event.step or event.epoch
