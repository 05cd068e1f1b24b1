"""Bringing what `measure` hooks give into the rows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from attrs import define

from hooklib.backend.ranks import Ranks
from hooklib.run.state.means import Mean, reduce_means


@define
class _Sum:
    hook: str
    total: Any = 0.0  # on the device, if the values are
    count: int = 0


class Measured:
    """The values since the last row."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._sums: dict[str, _Sum] = {}

    def record(self, hook: str, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if name not in self._sums:
                self._sums[name] = _Sum(hook)
            own = self._sums[name]
            if own.hook != hook:
                raise _taken(hook, name, f"{own.hook} measures too")
            own.total = own.total + _precise(value)
            own.count += 1

    def take(self, row: Collection[str]) -> dict[str, float]:
        """The means over all ranks, which call this together. `row` has the names that are taken."""
        sums = self._sums
        self._sums = {}
        means = {name: Mean(float(own.total) / own.count, own.count) for name, own in sums.items()}
        values = reduce_means(self._ranks, means)
        for name in values.keys() & set(row):
            raise _taken(sums[name].hook if name in sums else "A hook", name, "the row has already")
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
        self._sums = {name: own for name, own in self._sums.items() if math.isfinite(own.total)}

    def state_dict(self) -> dict[str, Any]:
        return {name: [own.hook, float(own.total), own.count] for name, own in self._sums.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums = {name: _Sum(*saved) for name, saved in state.items()}


def _taken(hook: str, name: str, by: str) -> ValueError:
    return ValueError(f"{hook} measures {name!r}, which {by}. Give it another name.")


def _precise(value: Any) -> Any:
    if isinstance(value, float):
        return value
    from hooklib.backend.devices import most_precise

    value = value.full_tensor() if hasattr(value, "full_tensor") else value
    return value.to(most_precise(value.device))
