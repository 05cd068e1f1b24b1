"""Progress: one bar in a terminal or a notebook, and plain lines anywhere else."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from hooklib.core import checks
from hooklib.core.events import BatchCompleted, EpochStarted, ModelReady, RunCompleted, TrainingEvent
from hooklib.core.text import html
from hooklib.core.text.reprs import printable
from hooklib.core.transformers.routing import on
from hooklib.reporting.reporter import LiveOutput, Reporter, in_notebook
from hooklib.reporting.views import number

_FREE_LINES = 10  # without a terminal: this many rows, and then one for each _LINE_SECONDS that pass
_LINE_SECONDS = 5.0
_HEARTBEAT_SECONDS = 30.0
_LONG_SECONDS = 2.0

T = TypeVar("T")


class ProgressBar(Reporter):
    """Shows progress on standard error. It reads the loss from the device at most once in `interval` seconds.

    >>> ProgressBar(interval=2.0)
    ProgressBar(interval=2.0)
    """

    _bar: Any = None
    _live = False  # whether it draws a bar, or else prints lines
    _due = math.inf

    def __init__(self, interval: float = 0.2) -> None:
        self.interval = checks.number("ProgressBar's interval", interval)
        self.parameters = {"interval": interval}
        self._began = time.monotonic()
        self._lines = 0
        self._unprinted = ""

    @on(ModelReady)
    def _open(self, event: ModelReady) -> None:
        self._remember_run(event)
        self._began = time.monotonic()
        self._lines = 0
        self._unprinted = ""
        self._live = self._should_write(event) and (in_notebook() or sys.stderr.isatty())
        if not self._should_write(event):
            self._due = math.inf
        else:
            self._due = 0 if self._live else self._began + _HEARTBEAT_SECONDS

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
        if self._live:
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
        if event.completion_reason == "stopped" and self._should_write(event):
            print(printable(f"stopped: {event.access.history.stop_reason}"), file=_stream())

    def _print(self, line: str) -> None:
        print(line, file=_stream(), flush=True)
        self._lines = self._lines + 1
        self._unprinted = ""
        self._due = time.monotonic() + _HEARTBEAT_SECONDS

    def _draw(self, event: TrainingEvent, loss: Mapping[str, float]) -> None:
        done, total, unit = _extent(event)
        if self._bar is None:
            self._bar = (_NotebookBar if in_notebook() else _TerminalBar)(done, total, unit)
        newest_first = dict(reversed(list(event.metrics.items())))  # so that a narrow window shows validation
        self._bar.show(done, total, _epoch(event), _values({**loss, **newest_first}))
        self._due = time.monotonic() + self.interval

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_bar": None}


def with_progress(items: Iterable[T], total: int | None, title: str, unit: str) -> Iterator[T]:
    """The items, and a bar once they have taken long. Without a terminal, a line now and then."""
    due = time.monotonic() + _LONG_SECONDS
    bar: Any = None
    done = 0
    try:
        for done, item in enumerate(items, start=1):
            yield item
            if time.monotonic() < due:
                continue
            if in_notebook() or sys.stderr.isatty():
                bar = bar or (_NotebookBar if in_notebook() else _TerminalBar)(done, total, unit)
                bar.show(done, total, title, "")
            else:
                print(f"{title}: {unit} {done}" + (f" of {total}" if total else ""), file=sys.stderr, flush=True)
            due = time.monotonic() + (0.2 if bar else _HEARTBEAT_SECONDS)
    finally:
        if bar:
            bar.show(done, total, title, "")
            bar.close()


class _TerminalBar:
    def __init__(self, done: int, total: int | None, unit: str) -> None:
        from tqdm import tqdm

        layout = "{l_bar}{bar:12}{r_bar}" if total else None
        self._tqdm = tqdm(initial=done, total=total, unit=unit, bar_format=layout, file=sys.stderr, dynamic_ncols=True)

    def show(self, done: int, total: int | None, title: str, values: str) -> None:
        self._tqdm.n = done
        self._tqdm.total = total
        self._tqdm.set_description(title, refresh=False)
        self._tqdm.set_postfix_str(values)

    def close(self) -> None:
        self._tqdm.close()


class _NotebookBar:
    """One output that is replaced, so it needs no widgets, and what hooks print does not break it up."""

    def __init__(self, done: int, total: int | None, unit: str) -> None:
        self._done = done
        self._unit = unit
        self._began = time.monotonic()
        self._display = LiveOutput()

    def show(self, done: int, total: int | None, title: str, values: str) -> None:
        from tqdm import tqdm

        layout = "{r_bar}" if total else None
        elapsed = time.monotonic() - self._began
        meter = tqdm.format_meter(done, total or 0, elapsed, unit=self._unit, bar_format=layout, initial=self._done)
        text = f"{title}  {meter.lstrip('| ')}"
        self._display.show({"text/html": html.progress(done, total, text, values), "text/plain": f"{text}  {values}"})

    def close(self) -> None:
        """The last state stays on the page."""


def _stream() -> Any:
    return sys.stdout if in_notebook() else sys.stderr


def _extent(event: TrainingEvent) -> tuple[int, int | None, str]:
    """How much is done, of how much, in the finest unit whose total is known."""
    access = event.access
    batch = event.identity.batch if event.identity else 0
    if access.max_steps:
        return event.step, access.max_steps, "step"
    if access.max_epochs and (length := access.batches_per_epoch):
        return max(event.epoch - 1, 0) * length + batch, access.max_epochs * length, "batch"
    is_under_way = isinstance(event, EpochStarted | BatchCompleted)
    return event.epoch - 1 if is_under_way else event.epoch, access.max_epochs, "epoch"


def _epoch(event: TrainingEvent) -> str:
    return f"epoch {event.epoch}" + (f"/{event.access.max_epochs}" if event.access.max_epochs else "")


def _values(values: Mapping[str, float]) -> str:
    return "  ".join(f"{printable(name)} {number(value)}" for name, value in values.items())


def _line(event: TrainingEvent, values: Mapping[str, float]) -> str:
    return f"{_epoch(event)}  step {event.step}  {_values(values)}"
