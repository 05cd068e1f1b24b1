"""How a run in a user's loop ends: at its end, a stop, a `break`, a signal or an exception."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NoReturn

from hooklib.backend.wrappers import is_module
from hooklib.core.errors import CheckpointError, HooklibWarning, warn
from hooklib.core.events import RunCompleted
from hooklib.run.body import Body, Section
from hooklib.run.course import Course
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.place import Place
from hooklib.run.saving.snapshot import Snapshot
from hooklib.run.signals import Signalled, Signals, raise_outside_the_generator

if TYPE_CHECKING:
    from hooklib.backend.run_weights import WeightsCopy

__tracebackhide__ = True


class WayOut:
    """Inside `with run:` it sees every exception. Without that, one in the loop's body looks like a `break`."""

    def __init__(self, run: Lifecycle, body: Body, place: Place, signals: Signals) -> None:
        self.in_with = False
        self.has_failed = False  # whether an error of the run's own is on its way through the loop's body
        self.has_raised = False  # whether `with run:` has seen an exception
        self._run = run
        self._body = body
        self._place = place
        self._signals = signals
        self._course = Course(run, signals)
        self._has_tried_the_last_save = False
        self._last_weights: WeightsCopy | None = None
        self._undo: Callable[[], None] | None = None  # a rollback or a snapshot that came ahead of its update
        self._at_the_break: WeightsCopy | None = None  # inside `with run:`, where the best are restored only later
        self._versions: list[int] = []  # of the parameters, once the best have taken their place

    def enter_with(self) -> None:
        self.in_with = True
        self._run.busy_with.add("with")
        if self._run.has_folder and self._run.is_running:
            self._signals.install()

    def leave_with(self) -> None:
        self.in_with = False
        self._at_the_break = None
        self._run.busy_with.discard("with")

    def come_back(self, to_the_last_weights: bool) -> None:
        """The run goes on. Weights that the user has put in the model since it ended stay there."""
        last, self._last_weights = self._last_weights, None
        undo, self._undo = self._undo, None
        if to_the_last_weights and self._versions == _versions(self._run.model):
            if last:
                self._run.access.weights.restore(last, "the last weights")
            if undo:
                undo()
        self.has_failed = self.has_raised = self._has_tried_the_last_save = False
        self._signals.forget()

    def close(self, wrap_up: Callable[[], None] | None, check: Callable[[], None], may_go_on: bool = False) -> None:
        """Write what is owed and a last checkpoint, and have the hooks clean up.

        Args:
            wrap_up: For a loop that was left before its end: finishes what is left of its pass and its epoch.
            check: Looks at a run that has come to its end.
            may_go_on: Whether a later loop would have to find the last weights, although this one was not left.
        """
        run = self._run
        if not run.is_running or run.hooks.owners.lost:
            self._signals.restore()
            run.finish("interrupted")
            return
        left_early = wrap_up is not None and not run.stopped
        with self._course.to_the_end(left_early), self._place.as_it_was_left() if wrap_up else nullcontext():
            if wrap_up:
                wrap_up()
                self._note_what_comes_early()
            self.end_if_signalled()
            for rates in run.optimizers:
                rates.refresh()  # what the loop wrote after its last update may call for a warning
            self._save()
            if left_early or may_go_on:
                self._keep_the_last_weights()
            else:
                check()
        self._versions = _versions(run.model)

    def close_the_phase(self, close: Callable[[], None], was_left: bool) -> None:
        """What the script has done since a `break` is no part of the phase. It stays in the model."""
        edited: dict[str, Any] = {}
        if was_left and self._run.is_running:
            self._place.is_in_doubt = True
            edited = self._run.access.weights.changed_since(self._at_the_break) if self._at_the_break else {}
        self._at_the_break = None
        close()
        if edited:
            self._run.access.weights.overwrite(edited)

    def fail(self, error: BaseException) -> None:
        """If a signal has come, it may be the cause: a loader's workers die of it. The weights are then saved."""
        run = self._run
        number = self._signals.received
        self.has_raised = True
        try:
            if number and run.is_running and run.ranks.size == 1 and isinstance(error, Exception):
                self._course.interrupt(Signalled(number), marked=True)
            run.finish(error=error)
        finally:
            self._signals.restore()

    def end_if_signalled(self) -> None:
        """All ranks must call this together."""
        try:
            self._signals.check()
        except Signalled as signalled:
            self._course.interrupt(signalled)

    def refuse(self, error: Exception, on_all_ranks: bool) -> NoReturn:
        """Raise for a misuse that shows in mid-run, after a save of what has been trained."""
        run = self._run
        if run.has_folder and (on_all_ranks or run.ranks.size == 1) and not self._place.is_repeating_the_top:
            run.checkpoints.save_any_progress()
        raise error

    def before_a_break(self) -> None:
        """After a report in a stopped run. A generator that is being closed cannot raise, and this still can."""
        if self.in_with or not self._run.has_folder or self._has_tried_the_last_save:
            return
        self._has_tried_the_last_save = True
        self._place.is_in_doubt = self._place.may_be_inside_an_epoch()
        if self._body.section is not Section.PASS or self._run.ranks.size > 1:  # or else it waits for the pass's end
            self.end_if_signalled()
        self._place.is_in_doubt = False
        self.has_failed = True
        self._run.checkpoints.try_the_last_save()
        self.has_failed = False

    def after_a_break(self, close: Callable[[], None]) -> None:
        """The loop's generator is being closed. In a stopped run that is taken for `if run.stopped: break`."""
        self._place.leave()
        if self.in_with:  # its end follows, and knows why
            self._at_the_break = self._copy_if_at_stake() if self._run.ranks.size == 1 else None
            return
        number = self._signals.received
        try:
            if self._run.stopped and not number:
                follows_a_report = self._body.is_reported and not self._run.sender.unfinished
                self._place.is_in_doubt = not follows_a_report or self._place.may_be_inside_an_epoch()
                close()
            else:
                self._close_alone(number)
        except HooklibWarning:
            raise  # a filter has made it an error
        except Exception as error:
            if not self.has_failed:
                warn(f"Closing the run raised {error!r}, which a break cannot pass on. Loop inside `with run:`.")
        finally:
            self._signals.restore()
            if number:
                raise_outside_the_generator(number)

    def with_the_last_weights(self, snapshot: Snapshot) -> Snapshot:
        """A closed run's state has those that it would go on from, although the model has the best."""
        if self._last_weights is None:
            return snapshot
        last = self._last_weights
        return snapshot | {"model": snapshot["model"] | last.model, "live_others": last.others()}

    def _save(self) -> None:
        run = self._run
        try:
            run.run_pending()
            run.save_last()
        except CheckpointError as error:
            if run.stopped:  # it still ends with the best weights
                self._keep_the_last_weights()
                run.finish("stopped", error)
            raise

    def _close_alone(self, signal_number: int | None) -> None:
        """Other ranks may not be here, and the body may have been left anywhere."""
        run = self._run
        if self.has_failed and not signal_number:
            run.finish("failed")
            return
        self._note_what_comes_early()
        try:
            run.checkpoints.save_alone()
        finally:
            if not signal_number:
                self._keep_the_last_weights()
            run.finish("interrupted", left_early=not signal_number)
            self._versions = _versions(run.model)

    def _note_what_comes_early(self) -> None:
        """The run never leaves weights that a hook has rejected. A resume, or going on, goes back to before that."""
        run = self._run
        if (run.pending.rollback or run.pending.snapshots) and self._body.is_inside_an_update() and not run.stopped:
            self._place.is_in_doubt = True
            self._undo = run.rollbacks.way_back()

    def _keep_the_last_weights(self) -> None:
        self._last_weights = self._copy_if_at_stake()

    def _copy_if_at_stake(self) -> WeightsCopy | None:
        """Only if a hook may be about to restore the best."""
        run = self._run
        changing = {handler.name for handler in run.wants.handlers if handler.routing.changes_weights}
        is_at_stake = is_module(run.model) and any(handler.name in changing for handler in run.wants[RunCompleted])
        copied: WeightsCopy | None = run.access.weights.take() if is_at_stake else None
        return copied


def _versions(model: Any) -> list[int]:
    return [parameter._version for parameter in model.parameters()] if is_module(model) else []
