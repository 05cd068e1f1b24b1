"""Timing rivals in many short interleaved rounds, so that the machine's drift falls on all alike."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping


class Stopwatch:
    """A clock that runs only during the last `steps` whole steps of a round, so that set-up is left out."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._times: list[float] = []
        self._seconds = 0.0

    def step(self) -> None:
        self._times.append(time.process_time())

    def read(self) -> float:
        if self._times:
            self._seconds += self._times[-1] - self._times[-1 - self._steps]
            self._times = []
        return self._seconds


def ratios(
    rivals: Mapping[str, Callable[[], object]], rounds: int, clock: Callable[[], float] = time.process_time
) -> dict[str, tuple[float, float]]:
    """For each rival, the median of its time over the first one's in the same round, and its median seconds."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    order = random.Random(0)
    for warming_up in [True] * 2 + [False] * rounds:
        for name in order.sample(list(rivals), len(rivals)):
            start = clock()
            rivals[name]()
            if not warming_up:
                seconds[name].append(clock() - start)
    baseline = next(iter(seconds.values()))
    return {
        name: (statistics.median(a / b for a, b in zip(own, baseline, strict=True)), statistics.median(own))
        for name, own in seconds.items()
    }


def show(title: str, results: Mapping[str, tuple[float, float]], count: int, unit: str) -> None:
    print(f"\n{title}")
    for name, (ratio, seconds) in results.items():
        print(f"  {name:42} {ratio:7.3f}  {seconds / count * 1e6:10.2f} us per {unit}", flush=True)
