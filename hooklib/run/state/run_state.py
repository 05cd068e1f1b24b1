"""`RunState`: all that a run knows about itself."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from attrs import evolve, fields

from hooklib.backend.ranks import Ranks
from hooklib.core.metric_names import is_bookkeeping
from hooklib.core.metrics import ExpectedMetrics, Metrics
from hooklib.run.history.history import History
from hooklib.run.history.journal import Journal
from hooklib.run.state.clock import StepClock, Stopwatch
from hooklib.run.state.measured import Measured
from hooklib.run.state.orders import Orders
from hooklib.run.state.position import Position


class RunState:
    """`position`, `orders` and `history` stay the same objects throughout, so the loop and the user may hold them."""

    def __init__(self, ranks: Ranks) -> None:
        self.id = os.urandom(8).hex()
        self.position = Position()
        self.orders = Orders()
        self.history = History()
        self.journal = Journal(self.history.decisions)
        self.metrics = Metrics()
        self.clock = Stopwatch()
        self.step_clock = StepClock(self.clock)
        self.measured = Measured(ranks)
        self.snapshot_steps: dict[str | None, int] = {}  # by tag

    @property
    def stopped(self) -> bool:
        return self.history.stop_reason is not None

    def stop(self, reason: str) -> None:
        """The first reason stands."""
        if not self.stopped:
            self.history.stop_reason = reason

    def clear_stop(self) -> None:
        self.history.stop_reason = None

    def adopt_id(self, run_id: str) -> None:
        self.id = run_id

    def expect(self, expected: ExpectedMetrics) -> None:
        self.metrics = evolve(self.metrics, expected=expected)

    def add_row(self, values: Mapping[str, float], rates: Mapping[str, float], mid_epoch: bool) -> None:
        rows = self.history.rows
        rows.append({"epoch": self.position.epoch, "step": self.position.step, **values, **rates})
        self.position.row_added(mid_epoch)
        self.metrics = self.metrics.updated(values, len(rows))

    def amend_row(self, values: Mapping[str, float], rates: Mapping[str, float]) -> None:
        """Give the last row the values that hooks have left in it."""
        rows = self.history.rows
        amended = {"epoch": rows[-1]["epoch"], "step": rows[-1]["step"], **values, **rates}
        rows[-1].clear()
        rows[-1].update(amended)
        self.metrics = self.metrics.updated(values, len(rows))

    def note_snapshot(self, tag: str | None) -> None:
        self.snapshot_steps[tag] = self.position.step

    def load_snapshot_steps(self, steps: Mapping[str | None, int]) -> None:
        self.snapshot_steps = dict(steps)

    def merge_epochs(self) -> None:
        """Each report so far has counted as an epoch. They turn out to be the start of the first."""
        for row in self.history.rows:
            row["epoch"] = 1
        self.position.start_epoch(1)
        self.position.open_epoch()

    def load(
        self,
        run_id: str,
        position: Position,
        orders: Orders,
        history: History,
        repeats: Mapping[str, list[int]],
        seconds: float,
    ) -> None:
        self.id = run_id
        _overwrite(self.position, position)
        _overwrite(self.orders, orders)
        _overwrite(self.history, history)
        self.journal = Journal(self.history.decisions, repeats)
        self.clock.set(seconds)
        latest = {}
        stamps = {}
        first_rows: dict[str, int] = {}
        for number, row in enumerate(history.rows, start=1):
            for name in row:
                if not is_bookkeeping(name):
                    latest[name] = row[name]
                    stamps[name] = number
                    first_rows.setdefault(name, number)
        self.metrics = Metrics(latest, stamps, len(history.rows), self.metrics.expected, first_rows)


def _overwrite(target: Any, source: Any) -> None:
    for attribute in fields(type(target)):
        setattr(target, attribute.name, getattr(source, attribute.name))
