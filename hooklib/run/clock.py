"""The run's clock, which counts only the time that is spent in training."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hooklib.backend.wrappers import wait_for


class _Notebook:
    """Adds up the time that IPython waits between two cells."""

    def __init__(self) -> None:
        self.idle_seconds = 0.0
        self._idle_since: float | None = None
        self._shell: Any = None

    def watch(self) -> None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if shell is not None and shell is not self._shell:
            self._shell = shell
            shell.events.register("pre_run_cell", self._wake)
            shell.events.register("post_run_cell", self._rest)

    def _rest(self, result: Any = None) -> None:
        self._idle_since = time.monotonic()

    def _wake(self, info: Any = None) -> None:
        if self._idle_since is not None:
            self.idle_seconds += time.monotonic() - self._idle_since
        self._idle_since = None


_NOTEBOOK = _Notebook()


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = 0.0  # up to the last start
        self._started_at: float | None = None
        self._rests_with_notebook = False

    def __call__(self) -> float:
        return self._seconds if self._started_at is None else self._seconds + self._now() - self._started_at

    def start(self) -> None:
        """If it runs already, the time since its last start is not counted."""
        _NOTEBOOK.watch()
        self._rests_with_notebook = threading.current_thread() is threading.main_thread()
        self._started_at = self._now()

    def stop(self) -> None:
        self._seconds = self()
        self._started_at = None

    def set(self, seconds: float) -> None:
        self._seconds = seconds
        if self._started_at is not None:
            self._started_at = self._now()

    def _now(self) -> float:
        return time.monotonic() - (_NOTEBOOK.idle_seconds if self._rests_with_notebook else 0.0)


class StepClock:
    """The run's clock, less the time in which it was paused."""

    def __init__(self, clock: Stopwatch) -> None:
        self._clock = clock
        self._paused_seconds = 0.0
        self._paused_at = 0.0
        self._pauses = 0

    def __call__(self) -> float:
        return (self._paused_at if self._pauses else self._clock()) - self._paused_seconds

    @contextmanager
    def paused(self, device: Any) -> Iterator[None]:
        """What the device has been given counts where it was given."""
        wait_for(device)
        if not self._pauses:
            self._paused_at = self._clock()
        self._pauses += 1
        try:
            yield
            wait_for(device)
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._paused_seconds += self._clock() - self._paused_at
