"""Warning of the hooks that wait for epochs, in a run that has none."""

from __future__ import annotations

import math

from hooklib.core.dispatch.handler import Handler
from hooklib.core.dispatch.table import Table
from hooklib.core.errors import warn
from hooklib.run.state.run_state import RunState


class EpochWatch:
    def __init__(self, table: Table, state: RunState) -> None:
        self._table = table
        self._state = state
        self._is_in_doubt = False
        self._warned: set[tuple[str, ...]] = set()

    def expect(self, max_steps: int | None, steps_per_epoch: float | None) -> None:
        """`max_steps` is the run's limit, if it has no other."""
        self._is_in_doubt = max_steps is not None and (steps_per_epoch or math.inf) > max_steps

    def note_unended_epoch(self) -> None:
        if self._is_in_doubt and self._state.position.epoch == 1 and len(self._state.history) >= 2:
            self._is_in_doubt = False
            self.warn("no epoch has ended so far")

    def warn(self, why: str) -> None:
        for handler in self._table.handlers:
            if handler.source not in self._warned and (problem := _problem(handler)):
                self._warned.add(handler.source)
                warn(f"{' | '.join(handler.source)} {problem[0]}, but {why}. {problem[1]}")


def _problem(handler: Handler) -> tuple[str, str] | None:
    """What the hook does, and the pipe that it needs."""
    if not handler.routing.is_placed:
        remedy = "For each row, add | on(MetricsReported). For every n updates, write call_every(n, unit='step')."
        return "runs at an epoch's end", remedy
    for gate in handler.every_gate():
        if pipe := gate.in_place_of_epochs(handler.needs):
            return "counts epochs", pipe
    if handler.routing.counts_epochs:
        return "counts epochs", "Gate a hook with after(step=...) or call_every(n, unit='step') instead."
    return None
