"""`run.steps`: a run of one epoch, which goes by the passes of a loop's body."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

from hooklib.core.errors import warn
from hooklib.run.course import Course, Item
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.state import RunState

_ROUND = 100  # of passes. It stands for an epoch in the question of which optimizer counts the steps.
__tracebackhide__ = True


class Stepping:
    """A checkpoint from the top of a pass has the state of that pass's start, and a resume repeats the pass."""

    def __init__(self, run: Lifecycle) -> None:
        self._run = run
        self._position = run.position
        self._attempts: int | None = None  # at the start of the pass in hand
        self._reports_to_repeat = 0
        self._is_before_the_loop = True

    @property
    def is_at_the_top(self) -> bool:
        """Whether no update of the pass in hand has been made."""
        return self._attempts in (None, self._position.attempts)

    def start_from_the_state(self) -> None:
        passes = self._position.passes
        self._reports_to_repeat = passes.reports if passes else 0

    def is_a_repeat(self) -> bool:
        """Count a report, unless the saved run has had it."""
        passes = self._position.passes
        if passes is None:
            return False
        if self._is_before_the_loop:
            return passes.had_rows_before
        if self._reports_to_repeat:
            self._reports_to_repeat -= 1
            return True
        self._position.report_in_pass()
        return False

    def check(self, n: int) -> None:
        run = self._run
        if any(rates.pure and not rates.per_step for rates in run.optimizers):
            raise ValueError("The schedule counts epochs, and run.steps has only one. Pass schedule_unit='step'.")
        run.sender.update_access(max_steps=n, counts_steps=True)
        run.epoch_watch.warn("under run.steps the whole run is one epoch")

    def __call__(self, n: int, course: Course) -> Iterator[int]:
        run = self._run
        self._begin()
        if run.stopped and not self._reports_to_repeat:
            warn(f"The run has stopped, so there are no more steps: {run.history.stop_reason}")
        for _ in course.epochs():
            for number, _ in course.passes(self._numbers(n), lambda: bool(self._reports_to_repeat)):
                self._start_pass()
                yield number
                if not run.is_running:
                    return
                self._end_pass()

    def leave(self) -> None:
        """The loop's body has been left after a stop."""
        if self.is_at_the_top:
            self._position.forget_pass()
            self._run.checkpoints.forget_the_top()
        else:
            self._end_pass()

    def _begin(self) -> None:
        position = self._position
        self._is_before_the_loop = False
        if position.passes is None:
            has_only_rows = bool(position.epoch) and not position.attempts
            if has_only_rows:
                self._run.state.merge_epochs()
            position.go_by_passes(had_rows_before=has_only_rows and bool(self._run.history))

    def _numbers(self, n: int) -> Iterator[Item]:
        while (passes := self._position.passes) and passes.done < n:  # a loaded state brings its own count
            yield passes.done + 1, False

    def _start_pass(self) -> None:
        self._attempts = self._position.attempts
        first = self._run.optimizers.first
        if first is None or not first.sees_updates:
            self._position.attempted()
            self._position.stepped()
        elif self._run.has_folder:
            self._run.checkpoints.keep_the_top()

    def _end_pass(self) -> None:
        self._attempts = None
        self._reports_to_repeat = 0
        self._position.end_pass()
        self._run.pending.epoch_done()  # the one epoch ends only with the loop
        if self._position.passes and self._position.passes.done % _ROUND == 0:
            self._run.optimizers.review_counter()
        self._run.checkpoints.forget_the_top()


class LastChecks:
    """The metrics that a run, as it was loaded, has for its present weights.

    A loop that evaluates at the top evaluates the saved weights once more after a resume. That is no new check.
    """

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
