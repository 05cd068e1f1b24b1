"""Keeping a loader's workers alive through a signal to the whole job, as SLURM sends it."""

from __future__ import annotations

import functools
import multiprocessing.util
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from attrs import frozen
from torch.utils.data import DataLoader

from hooklib.backend.data.loaders import all_parts_of


@contextmanager
def outliving_signals(sets: Iterable[Any]) -> Iterator[None]:
    """Workers that start in here leave signals to the run, which needs their batches to finish its update."""
    parts = [part for data in sets for part in all_parts_of(data)]
    loaders = {id(part): part for part in parts if isinstance(part, DataLoader) and part.num_workers}.values()
    if not loaders:
        yield
        return
    originals = [loader.worker_init_fn for loader in loaders]
    live_fits = _live_fits(os.getpid())
    for loader in loaders:
        loader.worker_init_fn = _SetUp(loader.worker_init_fn, live_fits)
    live_fits.value += 1
    try:
        yield
    finally:
        live_fits.value -= 1
        for loader, set_up in zip(loaders, originals, strict=True):
            loader.worker_init_fn = set_up


@functools.cache
def _live_fits(process: int) -> Any:
    """A count that this process's workers see too. At exit it is 0, since Python then ends them with SIGTERM."""
    count = multiprocessing.RawValue("i", 0)
    multiprocessing.util.Finalize(None, setattr, (count, "value", 0), exitpriority=0)
    return count


@frozen
class _SetUp:
    users: Callable[[int], None] | None
    live_fits: Any

    def __call__(self, worker: int) -> None:
        signal.signal(signal.SIGINT, lambda *_: None)  # unlike SIG_IGN, not passed on to programs that it starts
        signal.signal(signal.SIGTERM, self._end_unless_needed)
        if self.users:
            self.users(worker)

    def _end_unless_needed(self, *_: Any) -> None:
        if self.live_fits.value <= 0:
            os._exit(0)
