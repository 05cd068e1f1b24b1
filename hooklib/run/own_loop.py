"""A loop of the user's own: the generators that drive it, and what it tells the run."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, TypeVar

from hooklib.core import events as e
from hooklib.core.dispatch.calling import HookDirective
from hooklib.core.errors import NoBatchesError, warn
from hooklib.core.metrics import Mean
from hooklib.run.body import Body, Section
from hooklib.run.course import Course, Item
from hooklib.run.diagnostics import RepeatedEpoch
from hooklib.run.host import ON_AN_ITERATOR
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.loop_events import Kinds, LoopEvents
from hooklib.run.optimizers import Optimizers
from hooklib.run.phases import Limits
from hooklib.run.place import Place, ResumeAt
from hooklib.run.plain_steps import StepListener
from hooklib.run.reports import Reports
from hooklib.run.saving.checkpoints import Resume
from hooklib.run.saving.snapshot import Snapshot
from hooklib.run.signals import Signalled, Signals
from hooklib.run.strangers import Strangers
from hooklib.run.way_out import WayOut

E = TypeVar("E", bound=e.TrainingEvent)
Kind = Literal["epochs", "steps", "batches"]
_ROUND = 100  # of passes. It stands for an epoch in the question of which optimizer counts the steps.
__tracebackhide__ = True


class OwnLoop:
    """Puts together what is behind a `Run`."""

    def __init__(self, run: Lifecycle, emits: Kinds, clip_norm: float | None) -> None:
        self._run = run
        self._clip_norm = clip_norm
        self._strangers = Strangers([])
        self._was_closed = False  # by the script itself, since the last loop
        self._signals = Signals(run.ranks)
        self._events = LoopEvents(run, emits)
        self.body = Body(run, self._events)
        self._place = Place(run, self.body, self._events, self._signals)
        self._listener = StepListener(run, self.body, self._place, self._events, self._signals)
        self._reports = Reports(run, self.body, self._place)
        self.way_out = WayOut(run, self.body, self._place, self._signals)
        self._kind: Kind | None = None  # of the loop that the user is in, or has left
        self._course: Course | None = None
        self._was_resumed = False
        self._stop_cleared = False
        self._has_gone_on = False  # after it had ended
        self._repeated: RepeatedEpoch | None = None
        self._marker = next((kind for kind in e.STEP_EVENTS if kind in emits), None)  # the event that starts a batch
        self._attempts = run.position.attempts  # at the last emitted `BatchCompleted`

    def start(self, resume: Resume) -> None:
        """Open the run, at first or again. In a phase that the saved run had finished, it stays closed."""
        run = self._run
        try:
            run.checkpoints.include(self._place)
            checkpoint = run.open_and_resume(resume) if run.has_folder or resume or run.phases.awaited else None
            if run.phases.finished:
                run.finish()
                return
            if checkpoint:
                self._kind = None
                self._start_from(checkpoint)
            if self._stop_cleared:
                self.clear_stop()
            run.claim()
            run.hook_steps(self._listener, self._clip_norm)
            self._strangers = Strangers([rates.optimizer for rates in run.optimizers if rates.sees_updates])
            run.at_the_end.append(self._strangers.stop)
            run.begin()
            if run.has_folder:
                run.check_can_save()
            if not self.body.is_inside_an_update():
                run.run_pending()
        except BaseException as error:
            run.finish(error=error)
            raise

    def close(self) -> None:
        self.way_out.close(self._wrap_up if self._kind else None, self._check_at_the_end)

    def close_for_the_script(self) -> None:
        phases = self._run.phases
        if phases.awaited and not (phases.finished and phases.finished.was_closed):
            phases.refuse()
        self._was_closed = True
        self.close()

    def use(self, build: Callable[[], Optimizers]) -> None:
        run = self._run
        if "loop" in run.busy_with and run.is_running:
            raise ValueError(
                "run.use belongs between two loops. End this one, and go on in a second with a higher limit."
            )
        optimizers = build()
        run.check_fit(optimizers)
        self.way_out.close_the_phase(self.close, was_left=self._kind is not None)
        run.use(optimizers, self._was_closed)
        self._was_closed = False
        self.body.follow_the_optimizers()
        self._place.start_a_phase()
        self._listener = StepListener(run, self.body, self._place, self._events, self._signals)
        self.way_out.come_back(to_the_last_weights=False)
        if not run.phases.awaited:
            self._go_on()

    def clear_stop(self) -> None:
        """Also that of a checkpoint which is still to be loaded."""
        self._run.state.clear_stop()
        self._stop_cleared = self._run.phases.awaited is not None and not self._run.phases.finished

    def _go_on(self) -> None:
        """Open a run that has ended."""
        run = self._run
        body = self.body
        if body.section is Section.PASS and body.losses and not body.has_updated and self.way_out.has_raised:
            warn(
                f"The run is not exact: batch {run.position.batch} was cut off before its update, and is not repeated. "
                "For the exact run, resume from a checkpoint."
            )
        run.sender.forget_unfinished()
        run.rows.forget()
        self._events.forget_the_loop()
        self.body.passes_are_steps = False
        self._listener.expect_a_first_update()
        self.way_out.come_back(to_the_last_weights=True)
        self._has_gone_on = True
        self.start(resume=False)
        if self.way_out.in_with:
            self.way_out.enter_with()

    def _is_needed(self, course: Course, limits: Limits) -> bool:
        """Make the run ready for a loop with these `limits`, unless that is to yield nothing."""
        run = self._run
        self._was_closed = False
        if run.phases.finished:
            run.phases.check_loop(limits)
            self.start(resume=False)
            run.pass_over_the_phase(limits)
            return False
        if not run.is_running and not run.phases.awaited and run.has_ended_well and course.is_over():
            course.say_nothing_is_left("run")
            return False
        if not run.is_running:
            self._go_on()
        if course.is_beyond_its_limit() and not self._place.has_begun:
            course.say_nothing_is_left("run")
            self.way_out.close(None, self._check_at_the_end, may_go_on=True)
            return False
        run.sender.update_access(max_epochs=limits[0], max_steps=limits[1])
        return True

    # The loops

    def epochs(self, n: int) -> Iterator[int]:
        course = Course(self._run, self._signals, max_epochs=n)
        if not self._is_needed(course, (n, None)):
            return iter(())
        self._events.begin(no_epochs=None)
        return self._driven("epochs", course, self._epochs)

    def steps(self, n: int) -> Iterator[int]:
        run = self._run
        if any(rates.pure and not rates.per_step for rates in run.optimizers):
            raise ValueError("The schedule counts epochs, and run.steps has only one. Pass schedule_unit='step'.")
        course = Course(run, self._signals, max_passes=n)
        if not self._is_needed(course, (None, n)):
            return iter(())
        self._go_by_steps()
        self._events.begin(no_epochs="under run.steps the whole run is one epoch")
        return self._driven("steps", course, self._steps)

    def batches_by_steps(self, data: Any, n: int) -> Iterator[Any]:
        if self._kind == "epochs" and "loop" in self._run.busy_with and self._run.is_running:
            raise ValueError("run.batches(data, steps=n) is a loop by itself. Inside run.epochs, leave steps out.")
        course = Course(self._run, self._signals, max_steps=n)
        if not self._is_needed(course, (None, n)):
            return iter(())
        self._go_by_steps()
        self._events.begin(no_epochs=ON_AN_ITERATOR if isinstance(data, Iterator) else None)
        return self._driven("batches", course, lambda course, resume_at: self._by_steps(course, resume_at, data, n))

    def batches(self, data: Any) -> tuple[Generator[Any, None, None], int | None]:
        """The passes of this epoch, and how many they are."""
        if self._kind != "epochs" or self._course is None or self.body.section is Section.OUTSIDE:
            raise ValueError(
                "run.batches(data) belongs inside run.epochs. By itself, it is run.batches(data, steps=n)."
            )
        if self._place.is_in_batches:
            message = (
                f"run.batches is called a second time in epoch {self._run.position.epoch}. Go through validation "
                "data directly, without it. For more training data, chain or zip it into one call."
            )
            self.way_out.refuse(ValueError(message), on_all_ranks=True)
        with self._errors_of_the_data():
            count = self._place.batches.open(data, sets_epoch=False)
        self._hold_signals(has_passes=True)
        return self._passes(self._course), count

    def _driven(
        self, kind: Kind, course: Course, loop: Callable[[Course, ResumeAt | None], Iterator[Any]]
    ) -> Iterator[Any]:
        """The loop, and then the run's end, however it comes. A run that saves is given the signals."""
        run = self._run
        if not run.sender.has_opened("epoch"):
            run.state.clock.start()  # the time since `attach` was not training
        try:
            run.busy_with.add("loop")
            self._hold_signals(has_passes=kind != "epochs")
            if self._kind:  # an earlier loop was left
                with self._place.as_it_was_left():
                    self._wrap_up(goes_on=True)
            self._kind = kind
            self._course = course
            self._listener.looks_after = True
            yield from loop(course, self._place.begin())
            self._kind = None
            self.close()
        except Signalled as signalled:
            self._place.leave()
            course.interrupt(signalled)
        except GeneratorExit:
            if run.is_running and self._course is course:
                self.way_out.after_a_break(self.close)
            raise
        except BaseException as error:
            self._signals.restore()
            run.finish(error=error)
            raise
        finally:
            if self._course is course:
                run.busy_with.discard("loop")

    def _hold_signals(self, has_passes: bool) -> None:
        """Without a folder, only Ctrl-C waits, and only where a safe point is near."""
        if self._run.has_folder:
            self._signals.install()
        elif has_passes and self._run.ranks.size == 1:
            self._signals.install(only_ctrl_c=True)

    def _epochs(self, course: Course, resume_at: ResumeAt | None) -> Iterator[int]:
        run = self._run
        resume_at = self._go_on_by_epochs(course, resume_at)
        for epoch in course.epochs():
            self._start_epoch(resume_at, has_top=True)
            resume_at = None
            if not self._place.is_repeating_the_top:
                run.run_pending()
            self._place.body_has_run = True
            yield epoch
            if run.is_running:
                self._end_body()

    def _by_steps(self, course: Course, resume_at: ResumeAt | None, data: Any, n: int) -> Iterator[Any]:
        run = self._run
        resume_at = self._go_on_by_epochs(course, resume_at)
        for _ in course.epochs():
            self._start_epoch(resume_at, has_top=False)
            resume_at = None
            with self._errors_of_the_data():
                count = self._place.batches.open(data, sets_epoch=True)
                if run.position.epoch == 1:
                    run.epoch_watch.expect(n, count and count + run.position.batch)
                yield from self._place.batches.passes(course)
            if run.is_running:
                self._end_body()

    def _passes(self, course: Course) -> Generator[Any, None, None]:
        run = self._run
        epoch = run.position.epoch
        self._place.start_passes()
        try:
            with self._errors_of_the_data():
                yield from self._place.batches.passes(course)
        except Signalled as signalled:  # it would go through the loop's body, and never reach `run.epochs`
            self._place.leave()
            course.interrupt(signalled)
        except BaseException as error:
            is_current = self._course is course and run.position.epoch == epoch
            if is_current and self.body.section in (Section.BETWEEN, Section.PASS):
                self.body.was_left = True
                self.way_out.has_failed = not isinstance(error, GeneratorExit)
            raise
        if run.is_running and self.body.section is Section.BETWEEN:
            self._place.end_passes()

    def _steps(self, course: Course, resume_at: ResumeAt | None) -> Iterator[int]:
        run = self._run
        body = self.body
        position = run.position
        if position.passes is None:
            if position.epoch and not position.attempts:
                run.state.merge_epochs()
            position.count_passes(position.step)
        if (run.stopped and not body.reports_to_repeat) or (
            course.is_over() and position.passes and not self._has_gone_on
        ):
            course.say_nothing_is_left("run")
        self._events.add(e.BatchCompleted)
        for _ in course.epochs():
            body.start_passes()
            for number, _ in course.passes(
                self._numbers(), lambda: body.reports_to_repeat > 0 or body.gradients_wait()
            ):
                if body.counts_batches:
                    position.next_batch()
                body.start_pass()
                yield number
                if not run.is_running:
                    return
                self._end_pass()
            self._place.end_epoch()

    def _numbers(self) -> Iterator[Item]:
        position = self._run.position
        while position.passes is not None and position.passes < (self._run.access.max_steps or 0):
            yield position.passes + 1, False

    def _go_by_steps(self) -> None:
        first = self._run.optimizers.first
        self.body.passes_are_steps = first is None or not first.sees_updates
        self._run.sender.update_access(counts_steps=True)

    def _go_on_by_epochs(self, course: Course, resume_at: ResumeAt | None) -> ResumeAt | None:
        """End the open epoch if it is done. Returns where it goes on, if it is not."""
        run = self._run
        position = run.position
        has_its_place = resume_at == "passes" and position.passes is None
        position.count_passes(None)
        if position.in_epoch and (resume_at == "end" or (resume_at is None and position.reported)):
            run.end_epoch()
        if course.is_over() and (run.stopped or (position.epoch and not self._has_gone_on)):
            course.say_nothing_is_left("run")
        if not position.in_epoch:
            return None
        goes_on = self._was_resumed or self._has_gone_on
        if goes_on and position.epoch_has_update and not has_its_place and not self._place.has_a_loader():
            self._repeated = RepeatedEpoch(position)
        return resume_at

    def _start_epoch(self, resume_at: ResumeAt | None, has_top: bool) -> None:
        self._place.start_epoch(resume_at, has_top)
        self._listener.start_a_round()
        self._strangers.start_epoch()

    def _end_pass(self) -> None:
        run = self._run
        if run.position.passes is not None:
            run.position.count_passes(run.position.passes + 1)
        self.body.end_pass()
        if run.position.passes is not None:
            run.pending.epoch_done()  # the one epoch ends only with the loop
            if run.position.passes % _ROUND == 0:
                run.optimizers.review_counter()
                self._strangers.check(mid_epoch=True)

    def _leave_the_batches(self) -> None:
        """The body goes on after a `break` out of `run.batches`."""
        self.way_out.has_failed = False
        if self.body.section is Section.PASS and self.body.has_trained():
            self.body.end_pass()
        self._place.end_passes()

    def _end_body(self) -> None:
        run = self._run
        if self._place.is_repeating_the_top:
            self._place.batches.put_back()
            raise ValueError(
                f"The run was saved inside run.batches in epoch {run.position.epoch}, and the loop has not gone "
                "through run.batches there. Keep the loop as it was, or resume from the end of an epoch."
            )
        if self.body.section in (Section.BETWEEN, Section.PASS):
            self._leave_the_batches()
        self._strangers.check(mid_epoch=False)
        if not run.access.counts_steps and not self._was_resumed and not run.stopped:
            self._events.check()
        if self._kind != "steps":
            self._reports.add_left_over_losses()
        if self._repeated:
            self._repeated.after_epoch()
        self._place.end_epoch()

    def _wrap_up(self, goes_on: bool = False) -> None:
        """The loop was left. A pass that has made its update is done, and so is an epoch that has been reported."""
        run = self._run
        body = self.body
        if body.section is Section.PASS and (body.has_updated or ((run.stopped or goes_on) and body.has_trained())):
            self._end_pass()
        is_reported = self._place.resume_at() == "end"
        if is_reported and not run.stopped and self._place.may_be_inside_an_epoch():
            self._place.is_in_doubt = True
        elif run.position.awaits_the_epochs_end and (run.stopped or is_reported):
            self._end_body()
            run.end_epoch()

    def _check_at_the_end(self) -> None:
        run = self._run
        if self._repeated:
            self._repeated.at_the_end()
        if run.position.epoch and not run.stopped and not (self._was_resumed or self._has_gone_on):
            self._events.check()
            if run.history.rows and not run.hooks.metrics_are_known:
                run.check_metrics()
            self._events.check_steps_are_counted()
        self._events.warn_of_idle_hooks(self._was_resumed)

    @contextmanager
    def _errors_of_the_data(self) -> Iterator[None]:
        try:
            yield
        except NoBatchesError as error:
            self.way_out.refuse(error, on_all_ranks=True)
        except Exception:
            feed = self._place.batches.feed
            if feed and feed.has_failed and self._run.ranks.size == 1:
                self._signals.check()  # its workers may have died of a signal
            raise

    # What the loop tells the run

    def loss(self, loss: Any, weight: Any) -> Any:
        body = self.body
        if body.section is not Section.PASS or body.was_left:
            message = (
                "run.loss belongs in a pass of run.batches or run.steps: write `for batch in run.batches(data):`. "
                "A validation loss goes to run.report."
            )
            self.way_out.refuse(ValueError(message), on_all_ranks=False)
        return body.add_loss(loss, weight)

    def report(self, means: Mapping[str, Mean]) -> None:
        run = self._run
        if self.body.was_left:
            self._leave_the_batches()
        self._listener.start_a_round()
        with run.checkpoints.saving_before_a_refusal():
            self._strangers.check(mid_epoch=self.body.section is Section.PASS)
        if self._kind:
            self._reports.report_in_a_loop(means)
            if run.stopped:
                self.way_out.before_a_break()
        elif self._reports.report_outside(means, self._events.check):
            self._strangers.start_epoch()
            self.way_out.end_if_signalled()
            run.save_if_due()

    def baseline(self, means: Mapping[str, Mean]) -> None:
        position = self._run.position
        has_begun = bool(position.epoch or position.attempts)
        if not self._run.is_running or (
            (self._was_resumed or self._has_gone_on) and (has_begun or self._run.history.rows)
        ):
            return
        if has_begun:
            raise ValueError("run.baseline comes before the loop and its first update. Later values go to run.report.")
        self._reports.add_baseline(means)

    def emit(self, kind: type[E], payload: dict[str, Any]) -> tuple[E, list[HookDirective]]:
        run = self._run
        if kind not in self._events.emits:
            name = getattr(kind, "__name__", repr(kind))
            raise ValueError(f"{name} is not declared. Pass attach(..., emits=[{name}]).")
        run.ensure_epoch()
        self._events.emitted.add(kind)
        if kind is e.ForwardCompleted:
            payload.setdefault("captures", run.captures.take())
        if kind is e.LossComputed:
            payload.setdefault("backward_loss", payload.get("loss"))
        if self._place.is_repeating_the_top:
            return kind(run.access, run.sender.identity(), **payload), []
        if kind is self._marker and not self._place.is_in_batches:
            run.position.next_batch()
        result = run.sender.emit(kind, payload)
        if kind is e.BatchCompleted:
            if self._attempts != run.position.attempts:  # so this is a point between updates
                run.roll_back()
            self._attempts = run.position.attempts
        return result

    @contextmanager
    def validating(self) -> Iterator[None]:
        run = self._run
        if self.body.was_left:
            self._leave_the_batches()
        is_repeated = self._place.is_repeating_the_top
        if not is_repeated:
            self._reports.before_a_validation()
        with nullcontext() if is_repeated else run.validation():
            yield

    # State

    def state_dict(self) -> Snapshot:
        snapshot = self._run.serializer.whole() | self._place.state_dict()
        if self._place.is_repeating_the_top:
            return self._place.batches.as_saved(snapshot)
        return self.way_out.with_the_last_weights(snapshot)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._kind and self._place.is_in_batches and self.body.section in (Section.BETWEEN, Section.PASS):
            raise ValueError("A state cannot be loaded inside run.batches. Load it before the loop.")
        snapshot = self._run.load(state)
        if self._kind is None:
            self._start_from(snapshot)

    def _start_from(self, snapshot: Mapping[str, Any]) -> None:
        self._place.load_state_dict(snapshot)
        self._reports.start_from(snapshot)
        self._listener.expect_a_first_update()
        self._has_gone_on = False
        self._was_resumed = bool(self._run.position.epoch or self._run.history.rows)
