"""Which weights each value has scored: the live ones, or those that a validation had in their place."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from hooklib.backend.ranks import Ranks
from hooklib.core.metric_names import is_validation, read
from hooklib.monitors.scoring import Weights
from hooklib.run.state import Position


class Scored:
    """Hooks get it as `event.access.scored`. Whatever a validation swaps in counts as the "average"."""

    def __init__(self, position: Position, counts_steps: bool) -> None:
        self.is_validating = False
        self.hidden: Mapping[str, Any] = {}  # the live weights, while an average is swapped in
        self._position = position
        self.counts_steps = counts_steps
        self._by_name: dict[str, Weights | None] = {}
        self._validated_at: int | None = None
        self._is_reported = False  # whether that validation has had its row
        self._lent_at: int | None = None
        self._copy: Any = None  # of what it had, if its `around` hooks were no average's

    def of(self, name: str) -> Weights | None:
        """For the latest value of this metric. None if nobody can know."""
        return self._by_name[name] if name in self._by_name else self._judged(name, (), is_reported=False)

    def lend(self) -> None:
        """A copy of the average has been handed out, so the loop may score either."""
        self._lent_at = self._now()

    def validated_copy(self) -> Any:
        return self._copy if self._validated_at == self._now() else None

    def end_validation(self, awaits_its_row: bool, copy: Any) -> None:
        self._validated_at = self._now() if awaits_its_row else None
        self._is_reported = False
        self._copy = copy

    def add_row(self, names: Collection[str], validated: Collection[str] | None) -> None:
        """`validated` are the names that came from a validation, if the loop knows."""
        self._copy = self.validated_copy()
        if validated is not None:
            self._by_name.update({name: "average" if name in validated else "live" for name in names})
            return
        judged = {name: self._judged(name, names, self._is_reported) for name in names}
        self._is_reported = self._is_reported or "average" in judged.values()
        self._by_name.update(judged)

    def add_measured(self, names: Collection[str]) -> None:
        for name in names:
            self._by_name[name] = "average" if self.is_validating else self._outside_a_validation(name)

    def agree(self, ranks: Ranks) -> None:
        """One rank may have validated alone."""
        for theirs in ranks.gather(self._by_name):
            self._by_name.update({name: weights for name, weights in theirs.items() if weights != "live"})

    def state_dict(self) -> dict[str, Weights | None]:
        return dict(self._by_name)

    def load_state_dict(self, saved: Mapping[str, Weights | None]) -> None:
        self._by_name = dict(saved)
        self._validated_at = self._lent_at = self._copy = None

    def _judged(self, name: str, row: Collection[str], is_reported: bool) -> Weights | None:
        if read(name).split == "train" or (name == "loss" and any(map(is_validation, row))):
            return "live"
        if self.is_validating:
            return "average"
        if self._validated_at == self._now():
            return None if is_reported else "average"
        return self._outside_a_validation(name)

    def _outside_a_validation(self, name: str) -> Weights | None:
        return None if self._lent_at == self._now() and read(name).split != "train" else "live"

    def _now(self) -> int:
        return self._position.step if self.counts_steps else max(self._position.epoch, 1)
