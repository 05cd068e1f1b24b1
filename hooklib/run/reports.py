"""The reports of a user's loop: which are new after a resume, and the rows that they make."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from attrs import evolve

from hooklib.backend.ranks import Ranks, reduce_means
from hooklib.core.errors import warn
from hooklib.core.events import WeightsNeeded
from hooklib.core.metrics import Mean, as_number
from hooklib.run.body import Body, Section
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.place import Place
from hooklib.run.state import RunState

_LONG_WAIT = 60.0  # seconds
_LOSS = ""  # the key of `run.loss`'s mean among the reported ones, which no metric can have
__tracebackhide__ = True


def as_means(row: Any, values: Mapping[str, Any], ranks: Ranks) -> dict[str, Mean]:
    if not isinstance(row, Mapping | None) or not (row or values or ranks.size > 1):
        raise TypeError(f"report takes named values, as in report(val_loss=0.3) or a dict, not {row!r}.")
    return {name: _as_mean(name, value) for name, value in {**(row or {}), **values}.items()}


class Reports:
    def __init__(self, run: Lifecycle, body: Body, place: Place) -> None:
        self._run = run
        self._body = body
        self._place = place
        self._last_checks = LastChecks(run.state, run.access.counts_steps)
        self._counts_repeats = True  # whether a resumed loop knows how many of its reports it has had

    def start_from(self, snapshot: Mapping[str, Any]) -> None:
        self._last_checks = LastChecks(self._run.state, self._run.access.counts_steps)
        self._counts_repeats = bool((snapshot.get("own_loop") or {}).get("resume_at"))

    def report_in_a_loop(self, means: Mapping[str, Mean]) -> None:
        body = self._body
        if self._place.is_repeating_the_top:
            return
        if body.reports_to_repeat:
            body.reports_to_repeat -= 1
            body.count_report()
            return
        values: Mapping[str, float] = self._agreed(means, with_the_loss=True)
        if not self._counts_repeats:
            values = self._last_checks.without_repeats(values, in_epochs=True)
        body.count_report()
        if values:
            self._place.epoch_has_report = True
            self._add_row(values, mid_epoch=body.section is Section.PASS, names_complete=True, saves_wait=True)
            self._run.roll_back()

    def report_outside(self, means: Mapping[str, Mean], check_events: Callable[[], None]) -> bool:
        """Before a loop that the run drives, or without one. Returns whether the report has ended an epoch."""
        run = self._run
        place = self._place
        resume_at = place.resume_at()
        if resume_at and place.had_rows_before:
            return False
        if run.ranks.size > 1 and not self._last_checks.may_repeat and not self._is_before_the_loop():
            run.ensure_epoch()  # as a rank that has validated by itself has done
        agreed = self._agreed(means, with_the_loss=False)
        values = self._last_checks.without_repeats(agreed, in_epochs=False)
        if agreed and not values:
            place.go_back_to_the_load()  # the saved run was right here, after this very report
        if not values:
            return False
        is_inside = resume_at in ("top", "passes") or run.position.passes is not None
        if not is_inside:
            check_events()
        run.ensure_epoch()
        self._add_row(values, mid_epoch=is_inside, names_complete=True, saves_wait=is_inside)
        if not is_inside:
            place.forget_the_load()
            run.end_epoch()
            run.run_pending()
        run.roll_back()
        return not is_inside

    def add_baseline(self, means: Mapping[str, Mean]) -> None:
        if values := self._agreed(means, with_the_loss=False):
            self._add_row(values, mid_epoch=False, names_complete=False, saves_wait=True)

    def add_left_over_losses(self) -> None:
        """An epoch without a report still gets its `train_loss`. Other metrics may yet come with a report."""
        if self._place.epoch_has_report or not any(self._run.ranks.maximum(not self._body.mean.is_empty())):
            return
        if values := self._agreed({}, with_the_loss=True):
            self._run.expect(evolve(self._run.state.metrics.expected, awaits_validation=False))
            self._add_row(values, mid_epoch=False, names_complete=False, saves_wait=False)

    def before_a_validation(self) -> None:
        if not self._is_before_the_loop():
            self._run.ensure_epoch()
        self._meet_for_a_validation(is_own=True)

    def _is_before_the_loop(self) -> bool:
        """A validation there may be the baseline's, which starts no epoch."""
        return not self._place.has_begun and (not self._run.position.epoch or self._place.resume_at() is not None)

    def _agreed(self, means: Mapping[str, Mean], with_the_loss: bool) -> dict[str, float]:
        """The values over all ranks, after any validation that some of them make by themselves."""
        while self._meet_for_a_validation(is_own=False):
            pass
        if with_the_loss and self._run.wants[WeightsNeeded]:
            self._check_losses_that_may_be_rolled_back()
        loss = self._body.mean.take() if with_the_loss else None
        values = _over_the_ranks(self._run.ranks, {_LOSS: loss, **means} if loss else means)
        mean = values.pop(_LOSS, None)
        return values if mean is None else {"train_loss": mean} | values

    def _meet_for_a_validation(self, is_own: bool) -> bool:
        """One rank may validate alone while the others wait in `report`, but all must roll back together."""
        run = self._run
        if run.wants[WeightsNeeded] and run.ranks.size > 1:
            is_own = any(run.ranks.maximum(is_own))
        if is_own:
            run.need_weights()
        return is_own

    def _add_row(self, values: Mapping[str, float], mid_epoch: bool, names_complete: bool, saves_wait: bool) -> None:
        """If the row's `saves_wait` for the loop to come to a safe point, its weights are kept for them."""
        run = self._run
        if run.checkpoints.has_an_earlier_rows_best():
            run.checkpoints.save_requested(marked=True)
        run.report(values, mid_epoch, names_complete, saves_wait=saves_wait)

    def _check_losses_that_may_be_rolled_back(self) -> None:
        if any(self._run.ranks.maximum(not self._body.mean.is_finite())):
            self._run.need_weights()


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


def _over_the_ranks(ranks: Ranks, means: Mapping[str, Mean]) -> dict[str, float]:
    if ranks.size == 1 or not means:
        return reduce_means(ranks, means)
    message = "This rank has waited a minute in run.report. Ranks with nothing to say must call run.report() too."
    reminder = threading.Timer(_LONG_WAIT, warn, [message])
    reminder.start()
    try:
        return reduce_means(ranks, means)
    finally:
        reminder.cancel()


def _as_mean(name: str, value: Any) -> Mean:
    if isinstance(value, Mean):
        return Mean(as_number(name, value.value), value.count)
    return Mean(as_number(name, value))
