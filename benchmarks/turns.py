"""Timing two trainings that take turns every few steps, for differences of a percent on a machine whose speed drifts.

Each trains in a process of its own, since a run leaves a hook on every optimizer of its process. They share one core,
and swap processes each round, so that neither is luckier in its memory or in going first.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from paired import Stopwatch

TURN = 10  # steps
COLD = 2  # the first of a turn, in which the caches still hold the rival
Training = Callable[[], object]


class Result(NamedTuple):
    ratio: float  # of the second rival's step to the first one's
    margin: float  # two standard errors
    seconds: float  # of a step of the first rival


def in_turns(rivals: Sequence[Training], rounds: int, stopwatch: Stopwatch) -> Result:
    """Both `rivals` make equally many steps, and tell the `stopwatch` of each."""
    workers = [_start(rivals, stopwatch) for _ in rivals]
    _round(workers)  # which imports and warms up
    ratios = []
    seconds = []
    for _ in range(rounds // 2):
        turns = [_round(workers), _round(workers[::-1], first=1)]
        medians = [statistics.median(second / first for first, second in one) for one in turns]
        ratios.append(statistics.geometric_mean(medians))
        seconds += [first for one in turns for first, _ in one]
    for worker in workers:
        worker.send(None)
    margin = 2 * statistics.stdev(ratios) / math.sqrt(len(ratios))
    return Result(statistics.mean(ratios), margin, statistics.median(seconds))


def _round(workers: Sequence[Connection], first: int = 0) -> list[tuple[float, float]]:
    """For each turn but the first, which has the one-time checks, the seconds of a step of each rival."""
    turns: list[tuple[float, float]] = []
    while True:
        seconds = {}
        for rival in (first, 1 - first):
            workers[rival].send(rival)
            seconds[rival] = workers[rival].recv()
        if seconds[0] is None:
            return turns[1:]
        turns.append((seconds[0], seconds[1]))


def _start(rivals: Sequence[Training], stopwatch: Stopwatch) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=_work, args=(rivals, stopwatch, theirs), daemon=True).start()
    return ours


def _work(rivals: Sequence[Training], stopwatch: Stopwatch, parent: Connection) -> None:
    times: list[float] = []

    def step() -> None:
        times.append(time.process_time())
        if len(times) > TURN:
            parent.send((times[TURN] - times[COLD]) / (TURN - COLD))
            parent.recv()
            times[:] = [time.process_time()]

    stopwatch.step = step
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    while (rival := parent.recv()) is not None:
        times.clear()
        rivals[rival]()
        parent.send(None)
