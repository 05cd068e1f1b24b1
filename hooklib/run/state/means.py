"""Means that know how many items they cover, and their mean over the ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from attrs import frozen

from hooklib.backend.ranks import Ranks
from hooklib.core import checks


@frozen
class Mean:
    """A value for `run.report` that says how many items it covers, so that ranks are weighted exactly.

    Args:
        value: The mean on this rank.
        count: The number of items that it is the mean of.

    >>> with hl.attach([]) as run:
    ...     run.report(val_loss=Mean(0.25, count=100))
    >>> run.history["val_loss"]
    [0.25]
    """

    value: Any
    count: float = 1

    def __attrs_post_init__(self) -> None:
        checks.number("Mean's count", self.count)


def reduce_means(ranks: Ranks, values: Mapping[str, Mean]) -> dict[str, float]:
    """Each metric's mean over the ranks that have it, by count."""
    if ranks.size == 1:
        return {name: mean.value for name, mean in values.items()}
    shares: dict[str, list[Mean]] = {}
    for own in ranks.gather(dict(values)):
        for name, mean in own.items():
            shares.setdefault(name, []).append(mean)
    return {name: _weighted([mean for mean in means if mean.count]) for name, means in shares.items()}


def _weighted(means: list[Mean]) -> float:
    if not means:
        return math.nan
    if len({mean.value for mean in means}) == 1:
        return float(means[0].value)  # equal values stay as they are, to the bit
    return float(sum(mean.value * mean.count for mean in means) / sum(mean.count for mean in means))
