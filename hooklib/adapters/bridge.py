"""`Bridge`: all that an adapter sees of a run. It takes epochs, values and saves in the host's own order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from hooklib.adapters.host import Host, Rate, RateHolder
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
        self._holder = None
        if isinstance(optimizer, Rate):
            writes_lr = writes_lr or optimizer.set is None
            optimizer = self._holder = RateHolder(optimizer, OptimizerStepCompleted in host.sends)
            host = without(host, self._holder.lacks)
        optimizers = Optimizers(
            optimizer, scheduler, schedule_unit, hosted=True, with_own_scheduler=foreign, writes_lr=writes_lr
        )
        self._run = Lifecycle(hooks, host, optimizers, current_ranks(), model=model, scaler=scaler, saver=saver)
        self._updates = self._run.updates(list(optimizers)) if self._holder else None
        self._is_blocked = False
        self._run.expect(ExpectedMetrics(awaits_validation=validates))
        self._position = self._run.position
        self._validates = validates
        self._held: dict[str, float] = {}
        self._validated: dict[str, list[int]] = {}  # by metric, the epoch and the host's step of its last value
        self._has_warned_of_the_average = False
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
        return self._run.pending.end_epoch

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
            warn(f"The run has stopped, so there is nothing to resume: {self.run.history.stop_reason}")
        try:
            for rates in self._run.optimizers:
                rates.undo_cuts(applied=False)  # what an earlier `finish` has left
            self._run.begin(hook_steps=self._holder is None, **access)
            if will_save:
                self._run.check_can_save(whole=False)
            self._run.run_pending()
        except BaseException as error:
            self.fail(error)
            raise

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

    @_with_the_rate
    def complete_batch(self, loss: Any, weight: Any = None) -> None:
        """A training batch is done. Its `loss` and its `weight` are None if the host does not tell."""
        if self._run.wants[BatchCompleted]:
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

    def leave_validation(self) -> None:
        """It is over, and its values are still to come."""
        self._run.close_validation()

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

    # The host's checkpoints

    def warn_if_averaging(self, chooser: str) -> None:
        """Call this at a validation by which the host's `chooser` picks its best checkpoint."""
        if self._run.access.averaged_weights and not self._has_warned_of_the_average:
            self._has_warned_of_the_average = True
            warn(
                f"{chooser} picks a checkpoint by the score of the averaged weights, but {self._run.sender.host.name} "
                "stores and reloads the live ones. For the weights that earned the score, use "
                "load_weights(path, averaged=True), or add the hook KeepBest()."
            )

    def on_first_rank(self, function: Callable[[], None]) -> None:
        """Call `function` on rank 0, once all ranks are here, and while they wait."""
        self._run.ranks.gather(None)
        self._run.ranks.on_first(function)

    def state_dict(self) -> dict[str, Any]:
        """The state of the hooks and their run, for the host's checkpoint. It loads with `weights_only=True`."""
        from hooklib.backend.checkpoints.storable import storable

        of_the_bridge = {"held": dict(self._held), "validated": dict(self._validated)}
        state: dict[str, Any] = storable(self._run.serializer.own() | of_the_bridge)
        return state

    @_with_the_rate
    def resume(self, state: Mapping[str, Any] | None, step: int, *, clear_stop: bool = False) -> None:
        """Before `begin`, take the `state` from a checkpoint at `step`. With `clear_stop`, a stopped run goes on."""
        if state is not None:
            on_host = trees.tree_map(_on_host, state)  # a host may have mapped its whole checkpoint to the GPU
            self._run.load(unpacked(on_host), "The hooks' state in the checkpoint")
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
