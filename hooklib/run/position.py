"""The run's counters."""

from __future__ import annotations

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
