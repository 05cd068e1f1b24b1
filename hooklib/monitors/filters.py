"""Filters: functions from a metric's finite values so far to the value that is judged."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from attrs import frozen

from hooklib.core import checks

Filter = Callable[[Sequence[float]], float]


def get_last(values: Sequence[float]) -> float:
    """The latest of the `values`, unfiltered.

    >>> get_last([3.0, 2.0])
    2.0
    """
    return values[-1]


def trailing_mean(window: int) -> Filter:
    """The mean of the last `window` values, or of all while there are fewer.

    >>> trailing_mean(2)([9.0, 2.0, 1.0])
    1.5
    """
    return _TrailingMean(checks.whole_number("trailing_mean's window", window, at_least=1))


def moving_average(decay: float = 0.9) -> Filter:
    """An exponential moving average, of which each value keeps the share `decay`.

    That is `average = decay * average + (1 - decay) * value`, starting from the first value.

    >>> moving_average(0.5)([4.0, 2.0, 1.0])
    2.0
    """
    return _MovingAverage(checks.number("moving_average's decay", decay, "[0, 1)"))


@frozen(repr=False)
class _TrailingMean:
    window: int

    def __call__(self, values: Sequence[float]) -> float:
        recent = values[-self.window :]
        return math.fsum(recent) / len(recent)

    def __repr__(self) -> str:
        return f"trailing_mean({self.window})"


@frozen(repr=False)
class _MovingAverage:
    decay: float

    def __call__(self, values: Sequence[float]) -> float:
        average, *rest = values
        for value in rest:
            average += (1 - self.decay) * (value - average)
        return average

    def __repr__(self) -> str:
        return f"moving_average({self.decay})"
