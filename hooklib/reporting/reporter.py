"""What the hooks that show or write rows have in common."""

from __future__ import annotations

import math
import sys
from abc import abstractmethod
from typing import Any

from hooklib.core.events import MetricsReported, TrainingEvent
from hooklib.core.hooks.hook import TrainerHook
from hooklib.core.metric_names import is_bookkeeping
from hooklib.core.metrics import as_number


class Reporter(TrainerHook, priority={MetricsReported: math.inf}):
    """Handles each row on rank 0, after the hooks that may edit it.

    Once it has served a real run, its copies keep quiet in a replay.
    """

    trigger = (MetricsReported,)
    decides = ()
    _has_served = False

    def __call__(self, event: TrainingEvent, /) -> None:
        self._remember_run(event)
        if self._should_write(event):
            self._report(_finished_row(event), event)

    @abstractmethod
    def _report(self, row: dict[str, Any], event: TrainingEvent) -> None: ...

    def _remember_run(self, event: TrainingEvent) -> None:
        if not event.access.is_replay:
            self._has_served = True

    def _should_write(self, event: TrainingEvent) -> bool:
        if event.access.is_replay:
            return not self._has_served
        return event.identity is None or event.identity.rank == 0


def _finished_row(event: TrainingEvent) -> dict[str, Any]:
    """The history takes the hooks' edits only after the last hook, so at a row's own event they come from that."""
    rows = event.access.history.rows if event.access.history is not None else []
    recorded = {"epoch": event.epoch, "step": event.step, **(rows[-1] if rows else {})}
    if not isinstance(event, MetricsReported):
        return recorded
    counters = {name: recorded.pop(name) for name in ("epoch", "step")}
    values = {name: value if is_bookkeeping(name) else as_number(name, value) for name, value in event.row.items()}
    return counters | values | {name: value for name, value in recorded.items() if is_bookkeeping(name)}


class LiveOutput:
    """An output of a notebook cell that is replaced in place."""

    _handle: Any = None

    def show(self, bundle: dict[str, Any]) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None
