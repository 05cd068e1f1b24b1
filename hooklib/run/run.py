"""`Run`: the lifecycle, as a hand-written loop sees it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self, TypeVar

from attrs import evolve

from hooklib.core import checks
from hooklib.core import events as e
from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch import Verdict, merged
from hooklib.core.errors import warn
from hooklib.core.metrics import is_validation
from hooklib.core.questions import EpochScope, ValidationScope, title
from hooklib.core.registry import HookRegistry
from hooklib.run.agreement import Mean, reduce_means
from hooklib.run.history import History
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.rows import as_number
from hooklib.run.signals import Signalled, Signals
from hooklib.run.state import load_state, whole_state

E = TypeVar("E", bound=e.TrainingEvent)
__tracebackhide__ = True


class Run:
    """Hooks at work in a loop. `attach` makes one, and each adapter has one.

    >>> run = hl.attach([hl.EarlyStopping("loss", patience=1)])
    >>> for epoch in run.epochs(10):
    ...     run.report(loss=abs(epoch - 2))
    >>> run.history["loss"], run.stopped
    ([1.0, 0.0, 1.0], True)
    """

    def __init__(self, lifecycle: Lifecycle, emits: tuple[type[e.TrainingEvent], ...] = ()) -> None:
        self._run, self._emits = lifecycle, emits
        self._emitted: set[type] = set()
        self._batch_marker = next((kind for kind in e.STEP_EVENTS if kind in emits), None)
        self._in_loop = self._in_with = False
        self._resumed = lifecycle.position.in_epoch

    @property
    def history(self) -> History:
        return self._run.history

    @property
    def hooks(self) -> HookRegistry:
        return self._run.registry

    @property
    def lr(self) -> list[float]:
        """The real rate of each group."""
        return self._run.optimizers.real()

    @property
    def stopped(self) -> bool:
        """Whether a hook has said stop. In mid-epoch, it is for your loop to break."""
        return self._run.stopped

    def epochs(self, n: int) -> Iterator[int]:
        """The epoch numbers up to `n`, until a hook says stop. At its end the run is closed."""
        checks.whole("The number of epochs", n)
        self._check_open()
        self._run.access = evolve(self._run.access, max_epochs=n)
        return self._epochs(n)

    def report(self, row: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Add a row of numbers, NumPy scalars or one-element tensors. Outside `epochs` it ends an epoch."""
        self._check_open()
        if not isinstance(row, Mapping | None) or not (row or values):
            raise TypeError(f"report takes named values, as in report(val_loss=0.3) or a dict, not {row!r}.")
        run, given = self._run, {**(row or {}), **values}
        means = {name: value if isinstance(value, Mean) else Mean(value) for name, value in given.items()}
        numbers = {name: Mean(as_number(name, mean.value), mean.count) for name, mean in means.items()}
        run.ensure_epoch()
        run.report(reduce_means(run.ranks, numbers))
        if not run.names_checked:
            run.check_names()
        if not self._in_loop:
            run.end_epoch()
            run.settle()

    def emit(self, event_type: type[E], /, **payload: Any) -> tuple[E, TrainingDirective | None]:
        """Send an event that `emits` declares. Returns it as the hooks left it, and their merged directive.

        Stops, rates, clips, skipped updates and saves are carried out for you. `skip_batch`, `defer_step`
        and `end_epoch` are for your loop to obey.
        """
        self._check_open()
        if event_type not in self._emits:
            name = getattr(event_type, "__name__", repr(event_type))
            raise ValueError(f"{name} is not declared. Pass attach(..., emits=[{name}]).")
        run = self._run
        run.ensure_epoch()
        self._emitted.add(event_type)
        if event_type is self._batch_marker:
            run.position.batch += 1
            run.position.global_batch_step += 1
        if event_type is e.ForwardCompleted:
            payload.setdefault("captures", run.captures.take())
        if event_type is e.LossComputed:
            payload.setdefault("backward_loss", payload.get("loss"))
        verdicts: list[Verdict] = []
        run.table.route(event_type)
        event = run.deliver(event_type(run.access, run.identity(), **payload), verdicts)
        return event, merged(verdicts)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Put this around your validation, for `around("validation")` hooks and for the weights of `EMA`."""
        self._check_open()
        self._run.ensure_epoch()
        self._emitted.add(ValidationScope)
        with self._run.scope(ValidationScope):
            yield

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, with the state of the model, optimizer, scheduler and scaler if given."""
        self._run.claims.check()
        return whole_state(self._run)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_state(self._run, state)
        self._resumed = self._run.position.in_epoch

    def close(self) -> None:
        """Send `RunCompleted`, and take the run off the optimizer. A second call does nothing."""
        run = self._run
        if not run.running or self._in_loop or run.claims.lost:
            return run.finish("interrupted")
        with run.finishing():
            self._warn_of_idle_hooks()
            run.settle()
            run.saver.save_last()
        return None

    def __enter__(self) -> Self:
        self._check_open()
        self._in_with = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._in_with = False
        if error is None:
            self.close()
        else:
            self._run.finish(error=error)

    def __repr__(self) -> str:
        run = self._run
        state = f"stopped: {run.history.stop_reason}" if run.stopped else "open" if run.running else "closed"
        return f"<Run in {run.host.name} at epoch {run.position.epoch}, step {run.position.step}, {state}>"

    def _epochs(self, n: int) -> Iterator[int]:
        run, position, signals = self._run, self._run.position, Signals(self._run.ranks)
        self._in_loop = True
        try:
            if run.has_folder:
                signals.install()
            self._prepare_loop()
            while position.in_epoch or (position.epoch < n and not run.stopped):
                if position.in_epoch or run.start_epoch():
                    run.settle()
                    yield position.epoch
                    if not run.running:
                        return
                    run.end_epoch()
                run.settle()
                if run.has_folder:
                    signals.check()
            self._in_loop = False
            self.close()
        except Signalled as signalled:
            run.interrupt(signalled)
        except GeneratorExit:
            if not self._in_with:  # otherwise __exit__ follows, and knows why the loop was left
                run.finish("interrupted")
            raise
        except BaseException as error:
            run.finish(error=error)
            raise
        finally:
            signals.restore()

    def _prepare_loop(self) -> None:
        run, position = self._run, self._run.position
        if position.in_epoch and position.reported:
            run.end_epoch()
        elif position.in_epoch and self._resumed:
            if position.step > run.epoch_began_at:
                warn(
                    f"The run was saved inside epoch {position.epoch}, which starts again from its first batch, "
                    "so the resume is not exact. Save at the end of an epoch, or use Trainer."
                )
            run.open_scope(EpochScope)
        if run.stopped and not position.in_epoch:
            warn(f"The run has stopped, so there are no more epochs: {run.history.stop_reason}")

    def _check_open(self) -> None:
        self._run.claims.check()
        if not self._run.running:
            raise ValueError(
                "This run is closed. Attach a new one; to go on from here, give it this one's state_dict()."
            )

    def _warn_of_idle_hooks(self) -> None:
        run = self._run
        unsent = {kind for kind in (*self._emits, ValidationScope) if kind not in self._emitted}
        unsent |= set() if run.position.attempts else set(e.OPTIMIZER_EVENTS)
        unsent |= set() if run.history.rows else {e.MetricsReported}
        unsent |= set() if any(map(is_validation, run.metrics)) else {e.ValidationCompleted} - self._emitted
        for handler in run.table.handlers if run.position.epoch and not run.stopped else ():
            if handler.trigger and not handler.routing.optional and unsent.issuperset(handler.trigger):
                warn(f"{handler.name} never ran: this loop never sent {title(handler.trigger[0])}.")
