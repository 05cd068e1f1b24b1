"""The run's counters."""

from __future__ import annotations

import enum

from attrs import define


class Phase(enum.Enum):
    BETWEEN = "between epochs"
    STARTING = "in an epoch whose start hooks have yet to hear of"
    OPEN = "in an epoch"
    CUT_SHORT = "in an epoch that a limit has ended, and that a higher one may go on with"


@define
class Passes:
    """Of the body of a loop over `run.steps`."""

    done: int
    had_rows_before: bool  # the loop
    reports: int = 0  # in the pass in hand


@define
class Position:
    epoch: int = 0
    batch: int = 0
    global_batch_step: int = 0
    step: int = 0
    attempts: int = 0
    accumulation_index: int = 0
    accumulation_steps: int = 1
    phase: Phase = Phase.BETWEEN
    epoch_began_at: int = 0  # the step
    reported: bool = False  # whether a row for the epoch's end has been added since the last update
    passes: Passes | None = None  # in a run that goes by them

    @property
    def in_epoch(self) -> bool:
        return self.phase is not Phase.BETWEEN

    @property
    def awaits_the_epochs_end(self) -> bool:
        return self.phase in (Phase.STARTING, Phase.OPEN)

    @property
    def epochs_done(self) -> int:
        return self.epoch - 1 if self.in_epoch else self.epoch

    @property
    def epoch_has_update(self) -> bool:
        return self.step > self.epoch_began_at

    def start_epoch(self, number: int | None = None) -> None:
        self.epoch = number or self.epoch + 1
        self.batch = 0
        self.phase = Phase.STARTING
        self.epoch_began_at = self.step
        self.reported = False

    def open_epoch(self) -> None:
        self.phase = Phase.OPEN

    def cut_epoch_short(self) -> None:
        self.phase = Phase.CUT_SHORT

    def leave_epoch(self) -> None:
        self.phase = Phase.BETWEEN

    def accumulate(self, batches: int) -> None:
        self.accumulation_steps = batches

    def next_batch(self, accumulation_index: int = 0) -> None:
        self.batch += 1
        self.global_batch_step += 1
        self.accumulation_index = accumulation_index

    def go_to_batch(self, batch: int) -> None:
        self.batch = batch

    def take_back_batches(self, count: int) -> None:
        self.batch -= count
        self.global_batch_step -= count

    def go_by_passes(self, had_rows_before: bool) -> None:
        self.passes = Passes(self.step, had_rows_before)

    def go_by_epochs(self) -> None:
        self.passes = None

    def report_in_pass(self) -> None:
        assert self.passes
        self.passes.reports += 1

    def forget_pass(self) -> None:
        assert self.passes
        self.passes.reports = 0

    def end_pass(self) -> None:
        assert self.passes
        self.passes.done += 1
        self.passes.reports = 0

    def attempted(self) -> None:
        self.attempts += 1

    def stepped(self) -> None:
        self.step += 1
        self.reported = False

    def jump_to(self, step: int) -> None:
        """Take over the count of updates that this run has not seen."""
        self.step = step
        self.attempts = step
        self.epoch_began_at = step

    def row_added(self, mid_epoch: bool) -> None:
        self.reported = not mid_epoch
