"""What the hooks that show or write rows have in common."""

from __future__ import annotations

import sys
from abc import abstractmethod
from typing import Any

from hooklib.core.events import MetricsReported, TrainingEvent
from hooklib.core.hooks.hook import TrainerHook


class Reporter(TrainerHook):
    """Handles each row on rank 0. Once it has served a real run, its copies keep quiet in a replay."""

    trigger = (MetricsReported,)
    decides = ()
    _has_served = False

    def __call__(self, event: TrainingEvent, /) -> None:
        rows = event.access.history.rows if event.access.history is not None else []
        self._note_run(event)
        if self._should_write(event):
            row = {"epoch": event.epoch, "step": event.step, **(rows[-1] if rows else {}), **getattr(event, "row", {})}
            self._report(row, event)

    @abstractmethod
    def _report(self, row: dict[str, Any], event: TrainingEvent) -> None: ...

    def _note_run(self, event: TrainingEvent) -> None:
        if not event.access.is_replay:
            self._has_served = True

    def _should_write(self, event: TrainingEvent) -> bool:
        if event.access.is_replay:
            return not self._has_served
        return event.identity is None or event.identity.rank == 0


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
