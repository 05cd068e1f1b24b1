"""The run's counters and its clock."""

from __future__ import annotations

import time

from attrs import define


@define
class Position:
    epoch: int = 0
    batch: int = 0
    global_batch_step: int = 0
    step: int = 0
    attempts: int = 0
    accumulation_index: int = 0
    accumulation_steps: int = 1
    in_epoch: bool = False
    cut_short: bool = False  # a limit has ended the open epoch, and a higher one may go on with it
    reported: bool = False  # whether a row has been added since the last update of this epoch


class Stopwatch:
    def __init__(self) -> None:
        self.set(0.0)

    def __call__(self) -> float:
        return time.monotonic() - self._origin

    def set(self, seconds: float) -> None:
        self._origin = time.monotonic() - seconds
