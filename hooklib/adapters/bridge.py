"""`Bridge`: all that an adapter sees of a run. It takes epochs, values and saves in the host's own order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from hooklib.adapters.host import Host, Rate, RateHolder
from hooklib.adapters.host_weights import HostWeights
from hooklib.backend import trees
from hooklib.backend.checkpoints.storable import unpacked
from hooklib.backend.ranks import current_ranks, reduce_means
from hooklib.backend.wrappers import is_sharded
from hooklib.core import checks
from hooklib.core.errors import warn
from hooklib.core.events import BatchCompleted, OptimizerStepCompleted
from hooklib.core.hooks.hook import HookLike
from hooklib.core.metric_names import is_bookkeeping
from hooklib.core.metrics import ExpectedMetrics, Mean
from hooklib.core.registry import as_registry
from hooklib.run.host import NO_WAY, without
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.optimizers import Optimizers
from hooklib.run.run import Run
from hooklib.run.saving.checkpoints import Saver

__all__ = ["Bridge", "HasRun", "Saver"]

P = ParamSpec("P")
R = TypeVar("R")


def _with_the_rate(verb: Callable[Concatenate[Bridge, P], R]) -> Callable[Concatenate[Bridge, P], R]:
    """Hooks may run in this verb. So a `Rate` is read from the host before it, and written after it."""

    @functools.wraps(verb)
    def in_step(self: Bridge, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._holder is None:
            return verb(self, *args, **kwargs)
        self._holder.pull()
        try:
            return verb(self, *args, **kwargs)
        finally:
            self._holder.push()

    return in_step


def _on_host(leaf: Any) -> Any:
    return leaf.cpu() if hasattr(leaf, "cpu") and not is_sharded(leaf) else leaf


def _optimizers(optimizer: Any, scheduler: Any, unit: str, foreign: Collection[str], writes_lr: bool) -> Optimizers:
    writes_lr = writes_lr or (isinstance(optimizer, RateHolder) and not optimizer.can_be_set)
    return Optimizers(optimizer, scheduler, unit, hosted=True, with_own_scheduler=foreign, writes_lr=writes_lr)


class Bridge:
    """A run of hooks in a host, whose callbacks an adapter turns into these verbs.

    The least is `begin`, then `start_epoch`, `hold` and `end_epoch` for each epoch, and `finish`.

    Args:
        hooks: A list of hooks, or a `HookRegistry`.
        host: What the host sends and obeys.
        saver: How it writes a checkpoint, if it obeys "save_tags".
        validates: Whether values are to come through `close_validation`, so that monitors wait for those.
        model: The model, for hooks that need it.
        optimizer: A torch optimizer or a dict of them, whose `step` then sends the update events. Or else a `Rate`.
        scheduler: A torch scheduler that the host steps, or a pure schedule, which the run steps.
        schedule_unit: Whether a pure schedule moves with each "epoch" or each "step".
        foreign: The names of the optimizers whose rates the host moves, although no `scheduler` is given for them.
        scaler: The host's `GradScaler`, if it has one.
        writes_lr: Whether the host sets the rates itself in some other way.

    >>> bridge = Bridge([hl.EarlyStopping(patience=1)], Host("my framework"))
    >>> bridge.begin()
    >>> for epoch in (1, 2):
    ...     bridge.start_epoch(epoch)
    ...     bridge.hold({"loss": 1.0})
    ...     bridge.end_epoch()
    >>> bridge.should_stop
    True
    """

    def __init__(
        self,
        hooks: HookLike,
        host: Host,
        *,
        saver: Saver | None = None,
        validates: bool = False,
        model: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        schedule_unit: str = "epoch",
        foreign: Collection[str] = (),
        scaler: Any = None,
        writes_lr: bool = False,
    ) -> None:
        if saver is None:
            host = without(host, dict.fromkeys(["save_tags", "save_best"], NO_WAY))
        self._holder = (
            RateHolder(optimizer, OptimizerStepCompleted in host.sends) if isinstance(optimizer, Rate) else None
        )
        host = without(host, self._holder.lacks) if self._holder else host
        optimizers = _optimizers(self._holder or optimizer, scheduler, schedule_unit, foreign, writes_lr)
        self._run = Lifecycle(hooks, host, optimizers, current_ranks(), model=model, scaler=scaler, saver=saver)
        self._updates = self._run.updates(list(optimizers)) if self._holder else None
        self._weights = HostWeights()
        self._measured: dict[str, float] = {}
        self._is_blocked = False
        self._run.expect(ExpectedMetrics(awaits_validation=validates))
        self._position = self._run.position
        self._pending = self._run.pending
        self._validates = validates
        self._held: dict[str, float] = {}
        self._validated: dict[str, list[int]] = {}  # by metric, the epoch and the host's step of its last value
        self.run = Run(self._run)
        self.is_starting = True  # training has started or resumed, and no epoch has yet

    @property
    def is_running(self) -> bool:
        """Whether the run has begun, and has not finished."""
        return self._run.is_running

    @property
    def in_epoch(self) -> bool:
        """Whether an epoch has started, and has not ended."""
        return self.is_running and self._position.in_epoch

    @property
    def is_training(self) -> bool:
        """Whether a validation now would be one of training, and no check before or after it."""
        return self.in_epoch and not self.is_starting

    @property
    def should_stop(self) -> bool:
        """Whether a hook has said stop."""
        return self._run.stopped

    @property
    def should_end_epoch(self) -> bool:
        """Whether a hook has asked to leave out the rest of the epoch."""
        return self._pending.end_epoch

    @property
    def has_work(self) -> bool:
        """Whether this batch's end concerns the run. If not, `complete_batch` and `settle` may be left out."""
        if self._pending.is_calm:
            return False
        run = self._run
        if run.wants[BatchCompleted]:
            return True
        return self._pending.needs_pause or run.history.stop_reason is not None or run.replicas is not None

    @property
    def batches(self) -> int:
        """How many batches there have been, over all epochs."""
        return self._position.global_batch_step

    @property
    def attempted_updates(self) -> int:
        """How many updates have been begun, with those that were skipped."""
        return self._position.attempts

    @property
    def rollbacks(self) -> int:
        """How many there have been. After one, losses that were not finite should leave the host's means."""
        return self._run.rollbacks.count

    # The course of training

    @_with_the_rate
    def begin(self, /, *, will_save: bool = False, **access: Any) -> None:
        """Training starts. `access` has fields for `event.access`, such as `max_epochs`.

        If the host `will_save`, state that it could not save is refused now.
        """
        self.is_starting = True
        self._is_blocked = False
        if self.should_stop:
            warn(f"The run has stopped: {self.run.history.stop_reason}. To go on all the same, pass clear_stop=True.")
        try:
            for rates in self._run.optimizers:
                rates.undo_cuts(applied=False)  # what an earlier `finish` has left
            self._weights.put_back(self._run.model)
            self._run.begin(hook_steps=self._holder is None, **access)
            if will_save:
                self._run.check_can_save(whole=False)
            self._run.run_pending()
        except BaseException as error:
            self.fail(error)
            raise

    def use(self, optimizer: Any, scheduler: Any = None, *, foreign: Collection[str] = ()) -> None:
        """The host has another `optimizer`, `scheduler` and `foreign` now. A new phase begins, as at `Run.use`."""
        run = self._run
        holder = RateHolder(optimizer, bool(self._holder and self._holder.announces_updates)) if self._holder else None
        optimizers = _optimizers(holder or optimizer, scheduler, run.optimizers.unit, foreign, writes_lr=False)
        if holder:
            run.sender.use_host(without(run.sender.given_host, holder.lacks))
        run.check_fit(optimizers)
        run.unhook_steps()
        run.follow(optimizers)
        self._holder = holder
        self._updates = run.updates(list(optimizers)) if holder else None
        if not run.is_running:
            run.state.clear_stop()
        elif not holder:
            run.hook_steps()

    def limit_by_steps(self, max_steps: int, steps_per_epoch: float | None) -> None:
        """Say that `max_steps` is the only limit, and the `steps_per_epoch` if known. Epoch hooks may warn."""
        self._run.epoch_watch.expect(max_steps, steps_per_epoch)

    @_with_the_rate
    def start_epoch(self, number: int) -> None:
        """The epoch of this `number`, from 1, starts. After a resume, it may be the one that was open."""
        if not self.is_running:
            raise ValueError("Another run has taken over this optimizer. Put all the hooks in one callback.")
        goes_on = self.is_starting and self._position.in_epoch and self._position.epoch == number
        self.is_starting = False
        if goes_on:
            self._run.enter_epoch()
            return
        self.end_epoch()
        if not self.should_stop:
            self._run.start_epoch(max(number, self._position.epoch + 1))

    def count_batch(self) -> None:
        """A training batch starts."""
        self._position.next_batch()

    def start_updates(self) -> None:
        """With a `Rate`, call this before the host updates its weights."""
        if self._holder and self._updates:
            self._holder.pull()
            for rates in self._run.optimizers:
                rates.apply_cuts()
            self._holder.push(0.0 if self._is_blocked else None)

    def complete_updates(self, count: int = 1) -> None:
        """With a `Rate`, call this after the host has made `count` updates."""
        if self._holder and self._updates:
            for _ in range(0 if self._is_blocked else count):
                self._updates.complete(self._updates.prepare())
            for rates in self._run.optimizers:
                rates.undo_cuts(applied=False)
            self._holder.push()

    def complete_batch(self, loss: Any, weight: Any = None) -> None:
        """A training batch is done. Its `loss` and its `weight` are None if the host does not tell."""
        if self._run.wants[BatchCompleted]:
            self._send_the_batch(loss, weight)

    @_with_the_rate
    def _send_the_batch(self, loss: Any, weight: Any) -> None:
        self._run.sender.send(BatchCompleted, loss=loss, weight=weight)

    def block_steps(self) -> None:
        """Make whatever steps the host still takes do nothing."""
        self._is_blocked = True
        self._run.block_steps()

    @_with_the_rate
    def settle(self) -> None:
        """A point between updates, at which the host can save."""
        self._run.run_pending()

    @_with_the_rate
    def end_epoch(self) -> None:
        """The epoch is over. What is held becomes its last row."""
        self.leave_validation()
        if self.in_epoch:
            self.add_row(mid_epoch=False)
            self._run.end_epoch()
            self._run.roll_back()

    @_with_the_rate
    def finish(self) -> None:
        """Training has ended in good order. The host's optimizer then shows the real rate."""
        run = self._run
        with run.finishing():
            if run.is_running:
                self.end_epoch()
                if not run.hooks.metrics_are_known and self._position.epoch and not self.should_stop:
                    run.check_metrics()
                run.run_pending()
        for rates in run.optimizers:
            rates.leave_real()

    @_with_the_rate
    def fail(self, error: BaseException | None = None) -> None:
        """Training has ended with this `error`, or without one was interrupted. A finished run stays as it is."""
        self._run.finish(None if error else "interrupted", error)

    # Values

    def hold(self, values: Mapping[str, Any]) -> None:
        """Keep the scalars among these `values` for the next row. A `loss` becomes `train_loss`."""
        for name, value in values.items():
            is_scalar = checks.is_number(value) or math.prod(getattr(value, "shape", (0,))) == 1
            if is_scalar and not is_bookkeeping(name):
                self._held["train_loss" if name == "loss" else name] = float(value)

    def open_validation(self) -> None:
        """A validation starts, so `EMA` and other `around("validation")` hooks go to work."""
        if self.is_training:
            self._run.open_validation()

    def leave_validation(self, had_other_weights: bool = False) -> None:
        """It is over, and its values are still to come. If it `had_other_weights` of the host's, call this on those."""
        self._run.close_validation(had_other_weights)

    def add_baseline(self, values: Mapping[str, Any]) -> bool:
        """A row of epoch 0 for the `values` of an evaluation before training. Returns false if the run has begun."""
        if not self.is_running or self._position.epoch or self._position.step or self.run.history.rows:
            return False
        self.hold(values)
        self.add_row(mid_epoch=False, names_complete=False)
        return True

    def close_validation(self, values: Mapping[str, Any], step: int) -> bool:
        """It is over. Hold those `values` that are new at the host's `step`, and return whether there were any."""
        self.leave_validation()
        moment = [self._position.epoch, step]
        new = {name: value for name, value in values.items() if self._validated.get(name) != moment}
        if not self.is_training or not step or not new:
            return False
        self._validated |= dict.fromkeys(new, moment)
        self.hold(new)
        return True

    def add_side_row(self, values: Mapping[str, Any]) -> None:
        """A row of its own for these `values`, from an evaluation on training or test data."""
        if self.is_running and not self.is_starting:
            held = self._held
            self._held = {}
            self.hold(values)
            self.add_row(mid_epoch=self.in_epoch, names_complete=False)
            self._held = held

    def comes_from_validation(self, name: str) -> bool:
        """Whether `close_validation` has had a value of this `name`."""
        return name in self._validated

    @_with_the_rate
    def add_row(self, mid_epoch: bool, names_complete: bool = True) -> None:
        """Make a row of what is held, in `mid_epoch` or not. Unless `names_complete`, more metrics may follow."""
        run = self._run
        values = reduce_means(run.ranks, {name: Mean(value) for name, value in self._held.items()})
        self._held = {}
        if values:
            is_complete = names_complete and (bool(self._validated) or not self._validates)
            run.report(values, mid_epoch, is_complete, validated=self._validated if names_complete else None)
            row = run.history.rows[-1]
            self._measured |= {name: row[name] for name in row if name not in values and not is_bookkeeping(name)}

    # The host's logs

    def take_measured(self) -> dict[str, float]:
        """What hooks have added to the rows since the last call, for the host's loggers."""
        measured, self._measured = self._measured, {}
        return measured

    @property
    def used_rate(self) -> float | None:
        """The first group's real rate in the last update."""
        return self._run.optimizers.columns(since_update=True).get("lr")

    @contextmanager
    def showing_real_rates(self) -> Iterator[None]:
        """A context for a logger that reads the optimizer, in which that shows the cuts also under a scheduler."""
        self._show_rates(real=True)
        try:
            yield
        finally:
            self._show_rates(real=False)

    @_with_the_rate
    def _show_rates(self, real: bool) -> None:
        for rates in self._run.optimizers if self.is_running else ():
            if real:
                rates.leave_real()
            else:
                rates.undo_cuts(applied=False)

    # The host's checkpoints

    @property
    def averages(self) -> bool:
        """Whether a hook such as `EMA` validates other weights than the live ones."""
        routings = [handler.routing for handler in self._run.wants.handlers]
        return any(routing.rolls_back and routing.changes_weights for routing in routings)

    @property
    def best_checkpoint(self) -> tuple[float, Path | str] | None:
        """The value and the path of the first `SaveBest`'s best."""
        return next((kept[0] for kept in self._run.access.best_saves.values() if kept), None)

    def scored_the_average(self, path: Path | str | None = None, metric: str | None = None) -> bool:
        """Whether the checkpoint at `path`, which the host may have chosen by a `metric`, is to hold the average."""
        run = self._run
        if not run.access.averaged_weights:
            return False
        if (ours := run.serializer.best_saves.is_of_the_average(Path(str(path)).name)) is not None:
            return ours
        if metric is None or metric in self._validated:
            return bool(self._validated)
        return metric in run.state.metrics.latest and run.sender.scored.of(metric) == "average"

    def checkpointing(self, path: Path | str | None = None, metric: str | None = None) -> AbstractContextManager[None]:
        """The context in which the host writes that checkpoint, for a `path` and a `metric` as above.

        The model then has the weights that were scored. `state_dict` has the live ones, and a resume puts them back.
        """
        return self._weights.averaged(self._run.access) if self.scored_the_average(path, metric) else nullcontext()

    def on_first_rank(self, function: Callable[[], None]) -> None:
        """Call `function` on rank 0, once all ranks are here, and while they wait."""
        self._run.ranks.gather(None)
        self._run.ranks.on_first(function)

    def state_dict(self) -> dict[str, Any]:
        """The state of the hooks and their run, for the host's checkpoint. It loads with `weights_only=True`."""
        from hooklib.backend.checkpoints.storable import storable

        weights = self._weights.state_dict(self._run.access)
        of_the_bridge = {"held": dict(self._held), "validated": dict(self._validated)}
        state: dict[str, Any] = storable(self._run.serializer.own() | of_the_bridge | weights)
        return state

    @_with_the_rate
    def resume(self, state: Mapping[str, Any] | None, step: int, *, clear_stop: bool = False) -> None:
        """Before `begin`, take the `state` from a checkpoint at `step`. With `clear_stop`, a stopped run goes on."""
        if state is not None:
            on_host = trees.tree_map(_on_host, state)  # a host may have mapped its whole checkpoint to the GPU
            self._run.load(unpacked(on_host), "The hooks' state in the checkpoint")
            self._weights.load_state_dict(on_host)
            self._held = dict(state["held"])
            self._validated = dict(state["validated"])
            if clear_stop:
                self._run.state.clear_stop()
        elif step:
            warn("The checkpoint holds no state of hooklib's, so the hooks and the history start afresh.")
            self._position.jump_to(step)


class HasRun:
    """A base for a callback: it has `hooks`, and as `run` that of the bridge which it has put in `_latest`.

    A copy or a pickle of it keeps a closed run.
    """

    _latest: Bridge | None = None
    _closed_run: Run | None = None

    def __init__(self, hooks: HookLike) -> None:
        self.hooks = as_registry(hooks)

    @property
    def run(self) -> Run:
        """The run of the latest training."""
        return self._closed_run if self._latest is None and self._closed_run else self._bridge.run

    @property
    def _bridge(self) -> Bridge:
        if self._latest is None:
            raise AttributeError("The callback has no run until training starts.")
        return self._latest

    def __getstate__(self) -> dict[str, Any]:
        is_closed = self._latest and not self._latest.is_running
        return {**vars(self), "_latest": None} | ({"_closed_run": self.run} if is_closed else {})
