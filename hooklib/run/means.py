"""The means of what `measure` hooks give, for the next row."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hooklib.backend.ranks import Ranks, reduce_means
from hooklib.core.metrics import RunningSum


class Measured:
    """The values since the last row."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._sums: dict[str, tuple[str, RunningSum]] = {}  # by name, with the hook that measures it

    def record(self, hook: str, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            owner, running = self._sums.setdefault(name, (hook, RunningSum()))
            if owner != hook:
                raise _taken(hook, name, f"{owner} measures too")
            running.add(value)

    def take(self, row: Collection[str]) -> dict[str, float]:
        """The means over all ranks, which call this together. `row` has the names that are taken."""
        sums = self._sums
        self._sums = {}
        values = reduce_means(self._ranks, {name: running.mean() for name, (_, running) in sums.items()})
        for name in values.keys() & set(row):
            raise _taken(sums[name][0] if name in sums else "A hook", name, "the row has already")
        return values

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """What is recorded in this context reaches no row."""
        sums = self._sums
        self._sums = {}
        try:
            yield
        finally:
            self._sums = sums

    def drop_non_finite(self) -> None:
        self._sums = {name: (hook, running) for name, (hook, running) in self._sums.items() if running.is_finite()}

    def state_dict(self) -> dict[str, Any]:
        return {name: [hook, float(running.total), running.count] for name, (hook, running) in self._sums.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums = {name: (hook, RunningSum(total, count)) for name, (hook, total, count) in state.items()}


def _taken(hook: str, name: str, by: str) -> ValueError:
    return ValueError(f"{hook} measures {name!r}, which {by}. Give it another name.")
