"""`Run`: the lifecycle, as a hand-written loop sees it."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

from hooklib.backend.ranks import Ranks
from hooklib.core import checks, habits
from hooklib.core import events as e
from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch.calling import merged
from hooklib.core.registry import HookRegistry
from hooklib.run.history.history import History
from hooklib.run.host import Host
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.optimizers import Optimizers
from hooklib.run.own_loop import OwnLoop
from hooklib.run.reports import as_means

Unit = Literal["epoch", "step"]
T = TypeVar("T")
E = TypeVar("E", bound=e.TrainingEvent)
__tracebackhide__ = True


class Run:
    """Hooks at work in a loop. `attach` makes one, and each adapter has one: you never build it yourself.

    Args:
        lifecycle: The inside of the run.
        emits: The events that the loop has said it will `emit`.
        clip_norm: As `attach` was given it.
        writes_lr: Likewise.

    >>> run = hl.attach([hl.EarlyStopping("loss", patience=1)])
    >>> for epoch in run.epochs(10):
    ...     run.report(loss=abs(epoch - 2))
    >>> run.history["loss"], run.stopped
    ([1.0, 0.0, 1.0], True)
    """

    def __init__(
        self,
        lifecycle: Lifecycle,
        emits: tuple[type[e.TrainingEvent], ...] = (),
        *,
        clip_norm: float | None = None,
        writes_lr: bool = False,
    ) -> None:
        self._run = lifecycle
        self._loop = OwnLoop(lifecycle, emits, clip_norm)
        self._writes_lr = writes_lr
        self._can_go_on = False  # as a host's run or a copy cannot
        self._last_rates: list[float] = []  # in a copy, which has no optimizer

    @property
    def history(self) -> History:
        """The rows and the journal so far."""
        return self._run.history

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
        return self._run.position.step

    @property
    def epoch(self) -> int:
        """The epoch in hand, or the last one. It is 0 before the first."""
        return self._run.position.epoch

    @property
    def batch(self) -> int:
        """The batch in hand under `batches`, from 1 in each epoch. Unlike `enumerate`, it goes on after a resume."""
        return self._run.position.batch

    @property
    def stopped(self) -> bool:
        """Whether a hook has said stop. Inside a plain loop over the data, it is for you to break."""
        return self._run.stopped

    def epochs(self, n: int) -> Iterator[int]:
        """The epoch numbers up to `n`, until a hook says stop. At its end, or at a `break`, the run is closed.

        Like `batches` and `steps`, it goes on with a run that has ended or was interrupted. `n` is a total.
        """
        checks.whole_number("The number of epochs", n)
        self._check_can_go_on()
        return self._loop.epochs(n)

    def batches(self, data: Iterable[T], *, steps: int | None = None) -> Iterator[T]:
        """The batches of `data`, such that the run can save, stop and resume between any two.

        Inside `epochs`, it goes through them once, and has a length if they have one. It ends early when a hook stops
        the run or ends the epoch. It sends `BatchPrepared` and `BatchCompleted`.

        Args:
            data: Any iterable of batches. They are neither moved nor split between ranks.
            steps: Makes it a loop by itself, which goes through `data` as often as it takes to make this many updates,
                and then closes the run. Each time through is an epoch.

        >>> with hl.attach([], model=model, optimizer=optimizer) as run:
        ...     for inputs, targets in run.batches(train, steps=7):
        ...         optimizer.zero_grad()
        ...         run.loss(loss_fn(model(inputs), targets)).backward()
        ...         optimizer.step()
        >>> run.history["step"], run.history.columns
        ([3, 6, 7], ['epoch', 'step', 'train_loss', 'lr'])
        """
        if steps is not None:
            self._check_can_go_on()
            return self._loop.batches_by_steps(data, checks.whole_number("The number of steps", steps))
        self._check_open()
        passes, count = self._loop.batches(data)
        return passes if count is None else _Counted(passes, count)

    def steps(self, n: int) -> Iterator[int]:
        """The numbers 1 to `n`, one for each pass of your loop's body. After a resume they go on with the next.

        It is for loops that draw their own data: for a loader, see `batches`. The whole run is one epoch. Saves,
        stops and signals act between two passes. At its end, or at a `break`, the run is closed.

        >>> run = hl.attach([hl.stop() | hl.when(hl.below("loss", 0.3))])
        >>> for step in run.steps(100):
        ...     run.report(loss=1 / step)
        >>> run.step
        4
        """
        checks.whole_number("The number of steps", n)
        self._check_can_go_on()
        return self._loop.steps(n)

    def loss(self, loss: T, *, weight: Any = None) -> T:
        """Show hooks the loss of this pass of `batches` or `steps`, and return it as they left it, for `backward`.

        Each row then has `train_loss`, the weighted mean since the last. Nothing is read from the device.

        Args:
            loss: A tensor of one element, before you divide or scale it.
            weight: What it counts for, such as a number of tokens. By default the size of the batch, or else 1.
        """
        if not self._run.is_running:
            self._check_open()
        result: T = self._loop.loss(loss, weight)
        return result

    def baseline(self, row: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Like `report`, before the loop: a row of epoch 0, which monitors check. A resumed run ignores it.

        Args:
            row: Metrics by name, for names that cannot be keywords.
            values: Metrics by name.
        """
        self._check_can_go_on()
        self._loop.baseline(as_means(row, values, self._run.ranks))

    def report(self, row: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Add a row to the history. Outside `epochs`, `batches` and `steps`, that ends an epoch.

        On several ranks, all must call it. One that has nothing to say gives no values.

        Args:
            row: Metrics by name, for names that cannot be keywords.
            values: Metrics by name. Each is a number, a NumPy scalar, a tensor of one element or a `Mean`.
        """
        if self._run.phases.awaited:
            return
        self._check_open()
        self._loop.report(as_means(row, values, self._run.ranks))

    def emit(self, event_type: type[E], /, **payload: Any) -> tuple[E, TrainingDirective | None]:
        """Send an event. Returns it as the hooks left it, and their merged directive.

        Stops, rates, clips, skipped updates and saves are carried out for you. `skip_batch`, `defer_step`
        and `end_epoch` are for your loop to obey.

        Args:
            event_type: One of the events that `attach` was given as `emits`.
            payload: That event's own fields, such as `loss`.
        """
        self._check_open()
        event, directives = self._loop.emit(event_type, payload)
        return event, merged(directives)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Put this around your validation, for `around("validation")` hooks and for the weights of `EMA`."""
        if not self._run.phases.awaited:
            self._check_open()
        with nullcontext() if self._run.phases.awaited else self._loop.validating():
            yield

    def use(self, optimizer: Any, scheduler: Any = None, *, schedule_unit: Unit | None = None) -> None:
        """Between two loops, begin a new phase, with the same history, best values and folder.

        The stop, the cuts and the counts of bad checks start afresh. Epochs and steps count on.

        Args:
            optimizer: The phase's optimizer, or several, as for `attach`.
            scheduler: Its torch scheduler or pure schedule, which starts here.
            schedule_unit: Whether that moves with each "epoch" or each "step". By default, as in the last phase.

        >>> run = hl.attach([], model=model, optimizer=optimizer)
        >>> list(run.epochs(2))
        [1, 2]
        >>> run.use(torch.optim.AdamW(model.parameters()))
        >>> list(run.epochs(4)), run.lr
        ([3, 4], [0.001])
        """
        if not self._can_go_on:
            raise ValueError("Only a run that attach has made can be given another optimizer.")
        if optimizer is None:
            raise TypeError("run.use takes the new phase's optimizer, not None.")
        earlier = self._run.optimizers

        def build() -> Optimizers:
            earlier.clear_cuts_of(optimizer)
            return Optimizers(optimizer, scheduler, schedule_unit or earlier.unit, True, writes_lr=self._writes_lr)

        self._loop.use(build)

    def clear_stop(self) -> None:
        """Let a run that a hook has stopped go on in its next loop."""
        self._loop.clear_stop()

    def state_dict(self) -> dict[str, Any]:
        """All that a resume needs, with the state of the model, optimizer, scheduler and scaler if given."""
        self._run.check_owner()
        return self._loop.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state` that `state_dict` gave. One that does not fit is refused, and changes nothing."""
        self._loop.load_state_dict(state)

    def close(self) -> None:
        """Save, send `RunCompleted`, and take the run off the optimizer. A second call does nothing."""
        self._loop.close_for_the_script()

    def __enter__(self) -> Self:
        self._check_can_go_on()
        self._loop.way_out.enter_with()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._loop.way_out.leave_with()
        if error is None:
            self.close()
        else:
            self._loop.way_out.fail(error)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise habits.no_attribute("A run", name)

    def __repr__(self) -> str:
        position = self._run.position
        status = "open" if self._run.is_running else "closed"
        if self.stopped:
            status = f"stopped: {self.history.stop_reason}"
        return f"<Run in {self._run.sender.host.name} at epoch {position.epoch}, step {position.step}, {status}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._run.is_running:
            raise TypeError("A run that is open cannot be pickled or copied. Close it first, or take its state_dict().")
        return _closed, (self._run.sender.host.name, self._run.serializer.record(), self.lr)

    def _check_can_go_on(self) -> None:
        self._run.check_owner()
        if not self._can_go_on:
            self._check_open()

    def _check_open(self) -> None:
        self._run.check_owner()
        if not self._run.is_running:
            remedy = (
                "Go on with run.epochs or run.steps, or attach a new one" if self._can_go_on else "Attach a new one"
            )
            raise ValueError(f"This run is closed. {remedy}. Final scores go into run.history.summary.")


class _Counted(Generic[T]):
    """An iterator with a length. A `for` takes the generator with it, so that a `break` closes that at once."""

    def __init__(self, items: Generator[T, None, None], count: int) -> None:
        self._items: Iterator[T] | None = items
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        items = self._remaining()
        self._items = None
        return items

    def __next__(self) -> T:
        return next(self._remaining())

    def _remaining(self) -> Iterator[T]:
        if self._items is None:
            raise ValueError("These batches have been gone through. Call run.batches(data) anew, once in each epoch.")
        return self._items


def _closed(host: str, record: Mapping[str, Any], rates: list[float]) -> Run:
    """A closed run with this history. Users' pickles name this function."""
    lifecycle = Lifecycle((), Host(host), Optimizers(None, None, "epoch", hosted=True), Ranks())
    lifecycle.serializer.load_record(record)
    run = Run(lifecycle)
    run._last_rates = rates
    return run
