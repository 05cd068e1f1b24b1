"""`Run`: the lifecycle, as a hand-written loop sees it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Literal, Self, TypeVar

from hooklib.backend.ranks import Ranks, reduce_means
from hooklib.core import checks
from hooklib.core import events as e
from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch.calling import merged
from hooklib.core.dispatch.handler import Need, title
from hooklib.core.errors import HooklibWarning, warn
from hooklib.core.metric_names import is_validation
from hooklib.core.metrics import Mean, as_number
from hooklib.core.registry import HookRegistry
from hooklib.run.course import Course
from hooklib.run.history.history import History
from hooklib.run.host import Host
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.optimizers import Optimizers
from hooklib.run.signals import Signalled
from hooklib.run.stepping import LastChecks, Stepping

_LONG_WAIT = 60.0  # seconds
E = TypeVar("E", bound=e.TrainingEvent)
__tracebackhide__ = True


class Run:
    """Hooks at work in a loop. `attach` makes one, and each adapter has one: you never build it yourself.

    Args:
        lifecycle: The inside of the run.
        emits: The events that the loop has said it will `emit`.

    >>> run = hl.attach([hl.EarlyStopping("loss", patience=1)])
    >>> for epoch in run.epochs(10):
    ...     run.report(loss=abs(epoch - 2))
    >>> run.history["loss"], run.stopped
    ([1.0, 0.0, 1.0], True)
    """

    def __init__(self, lifecycle: Lifecycle, emits: tuple[type[e.TrainingEvent], ...] = ()) -> None:
        self._run = lifecycle
        self._state = lifecycle.state
        self._emits = emits
        self._emitted: set[Need] = set()
        self._batch_marker = next((kind for kind in e.STEP_EVENTS if kind in emits), None)
        self._loop: Literal["epochs", "steps"] | None = None  # which of them the user is in
        self._stepping = Stepping(lifecycle)
        self._last_rates: list[float] = []  # in a copy, which has no optimizer
        self._attempts = self._state.position.attempts  # at the last `BatchCompleted`
        self._in_with = False
        self._signalled: int | None = None  # a signal that had come when the loop's body was left
        self._start_from_the_state()

    @property
    def history(self) -> History:
        """The rows and the journal so far."""
        return self._state.history

    @property
    def hooks(self) -> HookRegistry:
        """The run's hooks. One that is added takes part from then on."""
        return self._run.hooks.registry

    @property
    def lr(self) -> list[float]:
        """The real rate of each group."""
        return self._run.optimizers.real() or list(self._last_rates)

    @property
    def step(self) -> int:
        """How many updates have been applied."""
        return self._state.position.step

    @property
    def epoch(self) -> int:
        """The epoch in hand, or the last one. It is 0 before the first."""
        return self._state.position.epoch

    @property
    def stopped(self) -> bool:
        """Whether a hook has said stop. In mid-epoch, it is for your loop to break."""
        return self._state.stopped

    def epochs(self, n: int) -> Iterator[int]:
        """The epoch numbers up to `n`, until a hook says stop. At its end, or at a `break`, the run is closed."""
        checks.whole_number("The number of epochs", n)
        self._check_open()
        self._run.sender.update_access(max_epochs=n)
        return self._driven("epochs", Course(self._run, max_epochs=n), self._epochs)

    def steps(self, n: int) -> Iterator[int]:
        """The numbers 1 to `n`, one for each pass of your loop's body. After a resume they go on with the next.

        The whole run is one epoch. Saves are written at the end of a pass, and a stop or a signal ends the loop
        there. At its end, or at a `break`, the run is closed.

        >>> run = hl.attach([hl.stop() | hl.when(hl.below("loss", 0.3))])
        >>> for step in run.steps(100):
        ...     run.report(loss=1 / step)
        >>> run.step
        4
        """
        checks.whole_number("The number of steps", n)
        self._check_open()
        self._stepping.check(n)
        return self._driven("steps", Course(self._run, max_passes=n), functools.partial(self._stepping, n))

    def report(self, row: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Add a row to the history. Outside `epochs` and `steps`, that ends an epoch.

        On several ranks, all must call it. One that has nothing to say gives no values.

        Args:
            row: Metrics by name, for names that cannot be keywords.
            values: Metrics by name. Each is a number, a NumPy scalar, a tensor of one element or a `Mean`.
        """
        self._check_open()
        if not isinstance(row, Mapping | None) or not (row or values or self._run.ranks.size > 1):
            raise TypeError(f"report takes named values, as in report(val_loss=0.3) or a dict, not {row!r}.")
        run = self._run
        means = {name: _as_mean(name, value) for name, value in {**(row or {}), **values}.items()}
        if run.ranks.size > 1 and not self._last_checks.may_repeat:
            run.ensure_epoch()  # as a rank that has validated by itself has done
        while self._meet_for_a_validation(is_own=False):
            pass
        new = self._last_checks.without_repeats(_over_the_ranks(run.ranks, means), self._loop == "epochs")
        if self._stepping.is_a_repeat() or not new:
            return
        by_passes = self._state.position.passes is not None
        run.ensure_epoch()
        run.report(new, mid_epoch=by_passes, names_complete=True)
        if by_passes:
            if self._stepping.is_at_the_top:
                run.run_pending()
        elif self._loop is None:
            run.end_epoch()
            run.run_pending()
        run.roll_back()

    def emit(self, event_type: type[E], /, **payload: Any) -> tuple[E, TrainingDirective | None]:
        """Send an event. Returns it as the hooks left it, and their merged directive.

        Stops, rates, clips, skipped updates and saves are carried out for you. `skip_batch`, `defer_step`
        and `end_epoch` are for your loop to obey.

        Args:
            event_type: One of the events that `attach` was given as `emits`.
            payload: That event's own fields, such as `loss`.
        """
        self._check_open()
        if event_type not in self._emits:
            name = getattr(event_type, "__name__", repr(event_type))
            raise ValueError(f"{name} is not declared. Pass attach(..., emits=[{name}]).")
        run = self._run
        run.ensure_epoch()
        self._emitted.add(event_type)
        if event_type is self._batch_marker:
            self._state.position.next_batch()
        if event_type is e.ForwardCompleted:
            payload.setdefault("captures", run.captures.take())
        if event_type is e.LossComputed:
            payload.setdefault("backward_loss", payload.get("loss"))
        event, directives = run.sender.emit(event_type, payload)
        if event_type is e.BatchCompleted:
            if self._attempts != self._state.position.attempts:  # so this is a point between updates
                run.roll_back()
            self._attempts = self._state.position.attempts
        return event, merged(directives)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Put this around your validation, for `around("validation")` hooks and for the weights of `EMA`."""
        self._check_open()
        self._run.ensure_epoch()
        self._meet_for_a_validation(is_own=True)
        with self._run.validation():
            yield

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, with the state of the model, optimizer, scheduler and scaler if given."""
        self._run.check_owner()
        return self._run.serializer.whole()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state` that `state_dict` gave. One that does not fit is refused, and changes nothing."""
        self._run.load(state)
        self._start_from_the_state()

    def close(self) -> None:
        """Send `RunCompleted`, and take the run off the optimizer. A second call does nothing."""
        run = self._run
        if not run.is_running or run.hooks.owners.lost:
            run.finish("interrupted")
        elif self._loop and not self.stopped:
            run.finish("interrupted", left_early=True)
        else:
            with run.finishing():
                if self._loop == "steps":
                    self._stepping.leave()
                if self._loop and self._state.position.in_epoch:  # left by `if run.stopped: break`
                    run.end_epoch()
                for rates in run.optimizers:
                    rates.refresh()  # what the loop wrote after its last update may call for a warning
                self._warn_of_idle_hooks()
                run.run_pending()
                run.save_last()

    def __enter__(self) -> Self:
        self._check_open()
        self._in_with = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._in_with = False
        if self._signalled and self._run.is_running:
            self._prepare_to_save_on_the_way_out()
            Course(self._run).interrupt(Signalled(self._signalled))
        if error is None:
            self.close()
        else:
            self._run.finish(error=error)

    def __repr__(self) -> str:
        position = self._state.position
        status = "open" if self._run.is_running else "closed"
        if self.stopped:
            status = f"stopped: {self.history.stop_reason}"
        return f"<Run in {self._run.sender.host.name} at epoch {position.epoch}, step {position.step}, {status}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._run.is_running:
            raise TypeError("A run that is open cannot be pickled or copied. Close it first, or take its state_dict().")
        return _closed, (self._run.sender.host.name, self._run.serializer.record(), self.lr)

    def _meet_for_a_validation(self, is_own: bool) -> bool:
        """One rank may validate alone while the others wait in `report`, but all must roll back together."""
        run = self._run
        if run.wants[e.WeightsNeeded] and run.ranks.size > 1:
            is_own = any(run.ranks.maximum(is_own))
        if is_own:
            run.need_weights()
        return is_own

    def _start_from_the_state(self) -> None:
        self._stepping.start_from_the_state()
        self._was_resumed = bool(self._state.position.epoch)
        self._resumed_in_epoch = self._state.position.in_epoch
        self._last_checks = LastChecks(self._state, self._run.access.counts_steps)

    def _epochs(self, course: Course) -> Iterator[int]:
        self._state.position.go_by_epochs()
        self._prepare_loop()
        for epoch in course.epochs():
            self._run.run_pending()
            yield epoch

    def _driven(
        self, loop: Literal["epochs", "steps"], course: Course, numbers: Callable[[Course], Iterator[int]]
    ) -> Iterator[int]:
        """The numbers, and then the run's end, however it comes. A run that saves is given the signals."""
        run = self._run
        signals = course.signals
        self._loop = loop
        if not run.sender.has_opened("epoch"):
            self._state.clock.start()  # the time since `attach` was not training
        try:
            if run.has_folder:
                signals.install()
            yield from numbers(course)
            if run.is_running:
                signals.check()
            self._loop = None
            self.close()
        except Signalled as signalled:
            course.interrupt(signalled)
        except GeneratorExit:
            if run.ranks.size == 1 and not self.stopped:  # its loader's workers may have died of the signal
                self._signalled = signals.received
            if not self._in_with:  # otherwise __exit__ follows, and knows why the loop was left
                self._close_after_a_break()
            raise
        except BaseException as error:
            run.finish(error=error)
            raise
        finally:
            signals.restore()

    def _close_after_a_break(self) -> None:
        try:
            if self._signalled and self._run.is_running:
                self._prepare_to_save_on_the_way_out()
                self._run.save_last()
                warn("The loop was left after a signal, and the run is saved. To exit too, loop inside `with run:`.")
            self.close()
        except HooklibWarning:
            raise  # a filter has made it an error
        except Exception as error:
            warn(f"Closing the run raised {error!r}, which a break cannot pass on. To get it, loop inside `with run:`.")

    def _prepare_to_save_on_the_way_out(self) -> None:
        if self._loop == "steps" and not self._stepping.is_at_the_top:
            self._stepping.leave()

    def _prepare_loop(self) -> None:
        position = self._state.position
        if position.in_epoch and position.reported:
            self._run.end_epoch()
        elif position.in_epoch and self._resumed_in_epoch:
            if position.epoch_has_update:
                warn(
                    f"The run was saved inside epoch {position.epoch}, which starts again from its first batch, "
                    "so the resume is not exact. Save at the end of an epoch, or use Trainer."
                )
            self._run.enter_epoch()
        if self.stopped and not position.in_epoch:
            warn(f"The run has stopped, so there are no more epochs: {self.history.stop_reason}")

    def _check_open(self) -> None:
        self._run.check_owner()
        if not self._run.is_running:
            raise ValueError(
                "This run is closed. Attach a new one; to go on from here, give it this one's state_dict()."
            )

    def _warn_of_idle_hooks(self) -> None:
        if self.stopped or not self._state.position.epoch:
            return
        unsent = self._unsent()
        for handler in self._run.wants.handlers:
            if not handler.routing.optional and unsent.issuperset(handler.needs):
                warn(f"{handler.name} never ran: this loop never sent {title(handler.needs[0])}.")
            elif not self._run.access.counts_steps and any(gate.reads_steps for gate in handler.every_gate()):
                warn(f"A gate of {handler.name} counts steps, but this run has seen none. Count epochs instead.")

    def _unsent(self) -> set[Need]:
        """What the loop could have sent, and has not."""
        state = self._state
        unsent: set[Need] = set()
        if not self._was_resumed:  # a checkpoint does not say which of these there have been
            unsent.update(self._emits)
            if not self._run.sender.has_opened("validation"):
                unsent.add("validation")
        elif not state.position.global_batch_step:
            unsent.update(kind for kind in self._emits if kind in e.STEP_EVENTS)
        if not state.position.attempts:
            unsent.update(e.OPTIMIZER_EVENTS)
        if not state.history.rows:
            unsent.add(e.MetricsReported)
        if not any(map(is_validation, state.metrics)):
            unsent.add(e.ValidationCompleted)
        return unsent - self._emitted


def _closed(host: str, record: Mapping[str, Any], rates: list[float]) -> Run:
    """A closed run with this history. Users' pickles name this function."""
    lifecycle = Lifecycle((), Host(host), Optimizers(None, None, "epoch", hosted=True), Ranks())
    lifecycle.serializer.load_record(record)
    run = Run(lifecycle)
    run._last_rates = rates
    return run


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
