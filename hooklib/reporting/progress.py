"""Progress: one bar in a terminal or a notebook, and plain lines anywhere else."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Mapping
from typing import Any

from hooklib.core import checks
from hooklib.core.events import BatchCompleted, EpochStarted, ModelReady, RunCompleted, TrainingEvent
from hooklib.core.transformers import on
from hooklib.reporting.reporter import Reporter, in_notebook
from hooklib.reporting.views import number

_FREE_LINES = 10  # without a terminal: this many rows, and then one for each _LINE_SECONDS that pass
_LINE_SECONDS = 5.0
_HEARTBEAT_SECONDS = 30.0


class ProgressBar(Reporter):
    """Shows progress on standard error. It reads the loss from the device at most once in `interval` seconds.

    >>> ProgressBar(interval=2.0)
    ProgressBar(interval=2.0)
    """

    _bar: Any = None
    _due = math.inf

    def __init__(self, interval: float = 0.2) -> None:
        self.interval = checks.number("ProgressBar's interval", interval)
        self.parameters = {"interval": interval}
        self._began, self._lines, self._unprinted = time.monotonic(), 0, ""

    @on(ModelReady)
    def _open(self, event: ModelReady) -> None:
        self._began, self._lines, self._unprinted = time.monotonic(), 0, ""
        self._live = self._speaks(event) and (in_notebook() or sys.stderr.isatty())
        self._due = math.inf if not self._speaks(event) else 0 if self._live else self._began + _HEARTBEAT_SECONDS

    @on(EpochStarted)
    def _new_epoch(self, event: EpochStarted) -> None:
        if self._live and time.monotonic() >= self._due:
            self._draw(event, {})

    @on(BatchCompleted, optional=True)
    def _tick(self, event: BatchCompleted) -> None:
        if time.monotonic() >= self._due:
            loss = {} if event.loss is None else {"loss": float(event.loss)}
            if self._live:
                self._draw(event, loss)
            else:
                self._print(_line(event, loss))

    def _report(self, row: dict[str, Any], event: TrainingEvent) -> None:
        if getattr(self, "_live", False):
            if time.monotonic() >= self._due:
                self._draw(event, {})
            return
        self._unprinted = _line(event, {name: row[name] for name in row if name not in ("epoch", "step")})
        if self._lines < _FREE_LINES + (time.monotonic() - self._began) / _LINE_SECONDS:
            self._print(self._unprinted)

    @on(RunCompleted)
    def _close(self, event: RunCompleted) -> None:
        if self._bar is not None:
            self._draw(event, {})
            self._bar.close()
            self._bar = None
        elif self._unprinted:
            self._print(self._unprinted)
        if event.completion_reason == "stopped" and self._speaks(event):
            print(f"stopped: {event.access.history.stop_reason}", file=_stream())

    def _print(self, line: str) -> None:
        print(line, file=_stream(), flush=True)
        self._lines, self._unprinted, self._due = self._lines + 1, "", time.monotonic() + _HEARTBEAT_SECONDS

    def _draw(self, event: TrainingEvent, loss: Mapping[str, float]) -> None:
        done, total, unit = _extent(event)
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(
                initial=done,
                total=total,
                unit=unit,
                file=_stream(),
                ncols=110 if in_notebook() else None,
                dynamic_ncols=not in_notebook(),
            )
        self._bar.n, self._bar.total = done, total
        self._bar.set_description(_epoch(event), refresh=False)
        newest_first = dict(reversed(list(event.metrics.items())))  # so that a narrow window shows validation
        self._bar.set_postfix_str(_values({**loss, **newest_first}))
        self._due = time.monotonic() + self.interval

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_bar": None}


def _stream() -> Any:
    return sys.stdout if in_notebook() else sys.stderr


def _extent(event: TrainingEvent) -> tuple[int, int | None, str]:
    """How much is done, of how much, in the finest unit whose total is known."""
    access, batch = event.access, event.identity.batch if event.identity else 0
    if access.max_steps:
        return event.step, access.max_steps, "step"
    if access.max_epochs and (length := access.batches_per_epoch):
        return max(event.epoch - 1, 0) * length + batch, access.max_epochs * length, "batch"
    return event.epoch - isinstance(event, EpochStarted | BatchCompleted), access.max_epochs, "epoch"


def _epoch(event: TrainingEvent) -> str:
    return f"epoch {event.epoch}" + (f"/{event.access.max_epochs}" if event.access.max_epochs else "")


def _values(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {number(value)}" for name, value in values.items())


def _line(event: TrainingEvent, values: Mapping[str, float]) -> str:
    return f"{_epoch(event)}  step {event.step}  {_values(values)}"
