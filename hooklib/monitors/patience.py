"""Patience that follows the run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from attrs import frozen

from hooklib.core import checks
from hooklib.core.events import TrainingEvent

Patience = int | Callable[[Any], int]
Place = Sequence[float]  # in epochs, and in steps


def share_of_remaining(f: float = 0.3) -> Callable[[Any], int]:
    """A `patience` of `f` times the checks that are still to come, rounded up, and at least 1.

    It waits long while much of the run is left, and gives up quickly near the end. The run's length must be known.

    >>> losses = {"val_loss": [1] * 20}
    >>> len(hl.replay([hl.EarlyStopping(patience=share_of_remaining(0.5))], losses))
    8
    """
    return ShareOfRemaining(checks.number("share_of_remaining's f", f, "(0, inf)"))


@frozen(repr=False)
class ShareOfRemaining:
    f: float

    def __call__(self, event: TrainingEvent) -> int:
        """Without a monitor to say which were checks, every row was one."""
        return self.after(max(len(event.access.history or ()), 1), place_of(event), event)

    def after(self, count: int, first: Place, event: TrainingEvent) -> int:
        """At the last of `count` checks, of which the first was at the place `first`."""
        limits = (event.access.max_epochs, event.access.max_steps)
        if not any(limits):
            raise ValueError(
                f"{self!r} needs the run's length. Loop over run.epochs(n) or run.steps(n), or set a limit."
            )
        to_come = []
        for limit, start, now in zip(limits, first, place_of(event), strict=True):
            gap = (now - start) / (count - 1) if count > 1 and now > start else now / count
            if limit and gap:
                to_come.append((limit - now) / gap)
        return max(math.ceil(round(self.f * min(to_come, default=1), 9)), 1)

    def __repr__(self) -> str:
        return f"share_of_remaining({self.f})"


def place_of(event: Any) -> Place:
    length = event.access.batches_per_epoch
    if getattr(event, "mid_epoch", False) and length and event.identity:
        return [event.epoch - 1 + event.identity.batch / length, event.step]
    return [event.epoch, event.step]
