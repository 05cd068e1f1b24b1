"""What a user's loop is asked to do at its optimizer's steps."""

from __future__ import annotations

from typing import Any

from hooklib.backend.wrappers import is_module, optimized
from hooklib.core.errors import warn
from hooklib.run.body import Body, Section
from hooklib.run.course import Course
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.loop_events import LoopEvents
from hooklib.run.place import Place
from hooklib.run.signals import Signalled, Signals
from hooklib.run.updates import Updates

__tracebackhide__ = True


class StepListener:
    """In a loop without passes, an update is the only sign of life, so saves and signals are carried out there.

    That is right after it, unless that would be half a round of several optimizers.
    """

    def __init__(self, run: Lifecycle, body: Body, place: Place, events: LoopEvents, signals: Signals) -> None:
        self.looks_before = True
        self.looks_after = run.has_folder or run.optimizers.take_turns
        self._run = run
        self._body = body
        self._place = place
        self._events = events
        self._signals = signals
        self._has_rounds = run.optimizers.take_turns
        self._stepped: set[int] = set()  # the optimizers of the round in hand
        self._is_first = True
        self._has_warned = False
        self._has_saved_for_a_signal = False

    def start_a_round(self) -> None:
        self._stepped = set()

    def expect_a_first_update(self) -> None:
        self._is_first = self.looks_before = True

    def before_update(self, optimizer: Any, has_closure: bool) -> None:
        if self._is_first:
            _check_it_is_the_models(self._run)
            self._check(is_early=has_closure or self._has_rounds)
            self._is_first = False
            self.looks_before = self._has_rounds
        if id(optimizer) in self._stepped:
            self.start_a_round()
            self._between_updates()

    def after_update(self, updates: Updates) -> None:
        self._body.count_update(updates)
        if self._has_rounds:
            self._stepped.add(id(updates.optimizers[0]))
        elif self._body.section is not Section.PASS:
            self._between_updates()

    def _check(self, is_early: bool) -> None:
        """If it `is_early` in a pass, a loss may yet come, and the pass's end makes the check."""
        if self._run.has_folder:
            self._run.check_schedulers(thorough=True)
        if not (is_early and self._body.section is Section.PASS):
            self._events.check()
        self._place.forget_the_load()

    def _between_updates(self) -> None:
        run = self._run
        if self._body.section not in (Section.OUTSIDE, Section.TOP):
            return
        if run.pending.has_pending:
            is_of_the_top = run.checkpoints.waits_for_a_row_at(run.position.epoch_began_at)  # which nothing would help
            run.run_pending()
            if not is_of_the_top:
                self._warn_of_a_marked_save()
        if self._signals.needs_polling and not self._has_saved_for_a_signal:
            try:
                self._signals.poll()
            except Signalled as signalled:
                self._save_for(signalled)

    def _save_for(self, signalled: Signalled) -> None:
        """The run ends with its epoch, where it can be resumed. A loop that shows no epochs ends at once."""
        run = self._run
        self._has_saved_for_a_signal = True
        if not self._place.has_begun and not run.position.epochs_done:
            Course(run, self._signals).interrupt(signalled, marked=True)
        run.save_last(marked=not self._place.has_begun)

    def _warn_of_a_marked_save(self) -> None:
        if self._run.checkpoints.owes_an_ordinary_save and not self._has_warned and not self._has_saved_for_a_signal:
            self._has_warned = True
            warn(
                f"A checkpoint was written inside epoch {self._run.position.epoch}, where this loop cannot go on, so a "
                "resume goes back to the end of an epoch. To lose less, go through the data with run.batches."
            )


def _check_it_is_the_models(run: Lifecycle) -> None:
    """A model that was built anew, as in a notebook, has gradients where its old optimizer has none."""
    parameters = optimized([rates.optimizer for rates in run.optimizers])
    if not is_module(run.model) or not parameters or any(parameter.grad is not None for parameter in parameters):
        return
    of_the_model = set(run.model.parameters())
    if of_the_model.isdisjoint(parameters) and any(parameter.grad is not None for parameter in of_the_model):
        raise ValueError(
            "The model has gradients, and the optimizer has none of its parameters, so nothing would train. "
            "Build the optimizer from model.parameters()."
        )
