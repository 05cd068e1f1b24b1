"""A loop that evaluates at the top evaluates the saved weights once more after a resume. That is no new check."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping

from hooklib.run.state.run_state import RunState


class LastChecks:
    """The metrics that a run, as it was loaded, has for its present weights."""

    def __init__(self, state: RunState, counts_steps: bool) -> None:
        self._position = state.position
        self._step = state.position.step
        rows = list(itertools.takewhile(lambda row: row["step"] == self._step, reversed(state.history.rows)))
        self._epoch = rows[0]["epoch"] if rows else 0
        counts_steps = counts_steps or state.position.passes is not None
        counts = Counter(name for row in rows for name in row)
        # A loop that has reported a metric twice without any update makes its progress in some other way.
        self._names = {name for name, count in counts.items() if counts_steps and (self._step or count == 1)}

    @property
    def may_repeat(self) -> bool:
        return bool(self._names) and self._position.step == self._step

    def without_repeats(self, values: Mapping[str, float], in_epochs: bool) -> Mapping[str, float]:
        """Inside `run.epochs`, a new epoch's report is always a check."""
        if self._position.step != self._step or (in_epochs and self._position.epoch != self._epoch):
            return values
        new = {name: value for name, value in values.items() if name not in self._names}
        self._names -= values.keys()
        return new
