"""The basic schedules. Those with a length stay at their last value after it."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable

from attrs import field, frozen

from hooklib.core.checks import number, valid, whole_number
from hooklib.schedules.schedule import Schedule


@frozen(repr=False)
class Constant(Schedule):
    """The base rate throughout.

    >>> Constant()(0.1, 1000)
    0.1
    """

    def __call__(self, base_lr: float, t: int) -> float:
        return base_lr


@frozen(repr=False)
class Cosine(Schedule):
    """Half a cosine wave, down from the base rate.

    Args:
        length: How many epochs or steps it takes.
        min_factor: Where it ends, as a share of the base.

    >>> [round(Cosine(4)(0.1, t), 4) for t in range(6)]
    [0.1, 0.0854, 0.05, 0.0146, 0.0, 0.0]
    """

    length: int = field(validator=valid(whole_number, 1))
    min_factor: float = field(default=0.0, validator=valid(number, "[0, 1]"))

    def __call__(self, base_lr: float, t: int) -> float:
        left = (1 + math.cos(math.pi * min(t / self.length, 1))) / 2
        return base_lr * (self.min_factor + (1 - self.min_factor) * left)


@frozen(repr=False)
class Exponential(Schedule):
    """The base rate, multiplied by `gamma` after each epoch or step.

    >>> Exponential(0.5)(1.0, 3)
    0.125
    """

    gamma: float = field(validator=valid(number, "(0, inf)"))

    def __call__(self, base_lr: float, t: int) -> float:
        return base_lr * self.gamma**t


@frozen(repr=False)
class Polynomial(Schedule):
    """A polynomial decay from the base rate.

    Args:
        length: How many epochs or steps it takes.
        power: The exponent. 1 gives a straight line.
        min_factor: Where it ends, as a share of the base.

    >>> Polynomial(4)(1.0, 1)
    0.75
    """

    length: int = field(validator=valid(whole_number, 1))
    power: float = field(default=1.0, validator=valid(number, "(0, inf)"))
    min_factor: float = field(default=0.0, validator=valid(number, "[0, 1]"))

    def __call__(self, base_lr: float, t: int) -> float:
        left = math.pow(1 - min(t / self.length, 1), self.power)
        return base_lr * (self.min_factor + (1 - self.min_factor) * left)


def _milestones(values: Iterable[int]) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise TypeError(f"Step's milestones are a list, such as [30, 60], not {values!r}.")
    return tuple(sorted(whole_number("Each of Step's milestones", value) for value in values))


@frozen(repr=False)
class Step(Schedule):
    """The base rate, cut at given times.

    Args:
        milestones: The numbers of finished epochs or steps at which it is cut.
        gamma: What each cut multiplies it by.

    >>> [Step([1, 3], gamma=0.5)(1.0, t) for t in range(4)]
    [1.0, 0.5, 0.5, 0.25]
    """

    milestones: tuple[int, ...] = field(converter=_milestones)
    gamma: float = field(default=0.1, validator=valid(number, "(0, inf)"))

    def __call__(self, base_lr: float, t: int) -> float:
        return base_lr * self.gamma ** bisect.bisect_right(self.milestones, t)
