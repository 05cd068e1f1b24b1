"""`run.steps`: a run of one epoch, which goes by the passes of a loop's body."""

from __future__ import annotations

from collections.abc import Iterator

from hooklib.core.errors import warn
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.saving.signals import Signals
from hooklib.run.state.position import Passes

_ROUND = 100  # of passes. It stands for an epoch in the question of which optimizer counts the steps.

__tracebackhide__ = True


class Stepping:
    """A checkpoint from the top of a pass has the state of that pass's start, and a resume repeats the pass."""

    def __init__(self, run: Lifecycle) -> None:
        self._run = run
        self._position = run.state.position
        self._attempts: int | None = None  # at the start of the pass in hand
        self._reports_to_repeat = 0
        self._is_before_the_loop = True

    @property
    def is_at_the_top(self) -> bool:
        """Whether no update of the pass in hand has been made."""
        return self._attempts in (None, self._position.attempts)

    def note_resume(self) -> None:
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

    def __call__(self, n: int, signals: Signals | None) -> Iterator[int]:
        run = self._run
        position = self._position
        passes = self._begin()
        while passes.done < n and (passes.reports or not run.state.stopped):
            self._start_pass(saves=signals is not None)
            yield passes.done + 1
            if not run.is_running:
                return
            self._end_pass()
            if passes.done % _ROUND == 0:
                run.optimizers.review_counter()
            run.settle()
            if signals and signals.needs_polling:
                signals.poll(passes.done)
            passes = position.passes or passes  # a loaded state brings its own
        if position.awaits_the_epochs_end:
            run.end_epoch(cut_short=not run.state.stopped)

    def leave(self) -> None:
        """The loop's body has been left after a stop."""
        if self.is_at_the_top:
            self._position.forget_pass()
            self._run.checkpoints.forget_the_top()
        else:
            self._end_pass()

    def _begin(self) -> Passes:
        run = self._run
        position = self._position
        self._is_before_the_loop = False
        if position.passes is None:
            has_only_rows = bool(position.epoch) and not position.attempts
            if has_only_rows:
                run.state.merge_epochs()
            position.go_by_passes(had_rows_before=has_only_rows and bool(run.state.history))
        assert position.passes
        if run.state.stopped and not position.passes.reports:
            warn(f"The run has stopped, so there are no more steps: {run.state.history.stop_reason}")
        elif position.passes.done < (run.sender.access.max_steps or 0):
            run.enter_epoch()
            run.settle()
        return position.passes

    def _start_pass(self, saves: bool) -> None:
        self._attempts = self._position.attempts
        first = self._run.optimizers.first
        if first is None or not first.sees_updates:
            self._position.attempted()
            self._position.stepped()
        elif saves:
            self._run.checkpoints.note_the_top()

    def _end_pass(self) -> None:
        self._attempts = None
        self._reports_to_repeat = 0
        self._position.end_pass()
        self._run.checkpoints.forget_the_top()
