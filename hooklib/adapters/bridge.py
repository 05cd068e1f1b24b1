"""`Bridge`: all that an adapter sees of a run. It takes epochs, values and saves in the host's own order."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from attrs import evolve

from hooklib.backend.ranks import current_ranks
from hooklib.core import checks
from hooklib.core.errors import warn
from hooklib.core.events import BatchCompleted
from hooklib.core.hooks.hook import HookLike
from hooklib.core.metric_names import is_bookkeeping
from hooklib.core.metrics import ExpectedMetrics
from hooklib.run.delivery.host import Host, Lacks
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.rates.optimizers import Optimizers
from hooklib.run.run import Run
from hooklib.run.saving.saver import Location, Saver
from hooklib.run.state.means import Mean, reduce_means

__all__ = ["ADVICE", "STATE_KEY", "Bridge", "HasRun", "Host", "Lacks", "Location", "Saver"]
STATE_KEY = "hooklib"
ADVICE = "it keeps the step to itself. Use hooklib.Trainer for this hook"


class Bridge:
    """Values are held until their row is complete, and travel in a checkpoint that is written meanwhile.

    Args:
        host: What the host sends and obeys.
        saver: How it writes a checkpoint.
        validates: Whether validation values are to come.
        foreign: The names of the optimizers whose rates the host moves, although no `scheduler` is given for them.
        writes_lr: Whether the host sets the rates itself in some other way.
    """

    def __init__(
        self,
        hooks: HookLike,
        host: Host,
        saver: Saver,
        *,
        validates: bool,
        model: Any = None,
        optimizer: Any = None,
        scheduler: Any = None,
        schedule_unit: str = "epoch",
        foreign: Collection[str] = (),
        scaler: Any = None,
        writes_lr: bool = False,
    ) -> None:
        optimizers = Optimizers(optimizer, scheduler, schedule_unit, hosted=True, foreign=foreign, writes_lr=writes_lr)
        self._run = Lifecycle(hooks, host, optimizers, current_ranks(), model=model, scaler=scaler, saver=saver)
        self._run.sender.expect(ExpectedMetrics(awaits_validation=validates))
        self._position = self._run.state.position
        self._validates = validates
        self._held: dict[str, float] = {}
        self._validated: dict[str, list[int]] = {}  # by metric, the epoch and the host's step of its last value
        self._has_warned_of_the_average = False
        self.run = Run(self._run)
        self.is_starting = True  # training has started or resumed, and no epoch has yet

    @property
    def is_running(self) -> bool:
        return self._run.is_running

    @property
    def in_epoch(self) -> bool:
        return self.is_running and self._position.in_epoch

    @property
    def is_training(self) -> bool:
        """Whether a validation now would be one of training, and no check before or after it."""
        return self.in_epoch and not self.is_starting

    @property
    def should_stop(self) -> bool:
        return self._run.state.stopped

    @property
    def should_end_epoch(self) -> bool:
        return self._run.state.orders.end_epoch

    @property
    def batches(self) -> int:
        """How many batches there have been, over all epochs."""
        return self._position.global_batch_step

    @property
    def attempted_updates(self) -> int:
        return self._position.attempts

    # The course of training

    def begin(self, will_save: bool = False, **access: Any) -> None:
        """If the host `will_save`, state that it could not save is refused now."""
        self.is_starting = True
        if self.should_stop:
            warn(f"The run has stopped, so there is nothing to resume: {self.run.history.stop_reason}")
        try:
            self._run.begin(hook_steps=True, **access)
            if will_save:
                self._run.checkpoints.check_can_save(whole=False)
            self._run.settle()
        except BaseException as error:
            self.fail(error)
            raise

    def limit_by_steps(self, max_steps: int, steps_per_epoch: float | None) -> None:
        """Say that the run has no other limit, so that hooks which wait for epochs in vain draw a warning."""
        self._run.epoch_watch.expect(max_steps, steps_per_epoch)

    def start_epoch(self, number: int) -> None:
        """After a resume, this goes on with the epoch that was open, or else ends it first."""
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
        self._position.next_batch()

    def complete_batch(self, loss: Any) -> None:
        if self._run.sender.wants[BatchCompleted]:
            self._run.sender.send(BatchCompleted, loss=loss)

    def block_steps(self) -> None:
        """Make whatever steps the host still takes do nothing."""
        self._run.block_steps()

    def settle(self) -> None:
        """A point between updates, at which the host can save."""
        self._run.settle()

    def end_epoch(self) -> None:
        self.leave_validation()
        if self.in_epoch:
            self.add_row(mid_epoch=False)
            self._run.end_epoch()

    def finish(self) -> None:
        run = self._run
        with run.finishing():
            if run.is_running:
                self.end_epoch()
                if not run.roster.metrics_are_known and self._position.epoch and not self.should_stop:
                    run.roster.check_metrics()
                run.settle()

    def fail(self, error: BaseException) -> None:
        self._run.finish(error=error)

    def abandon(self) -> None:
        """End a run that its host has left without a word."""
        self._run.finish("interrupted")

    # Values

    def hold(self, values: Mapping[str, Any]) -> None:
        """Keep the scalars among these for the next row."""
        for name, value in values.items():
            is_scalar = checks.is_number(value) or math.prod(getattr(value, "shape", (0,))) == 1
            if is_scalar and not is_bookkeeping(name):
                self._held["train_loss" if name == "loss" else name] = float(value)

    def open_validation(self) -> None:
        if self.is_training and not self._run.sender.is_open("validation"):
            self._run.sender.open_scope("validation")

    def leave_validation(self) -> None:
        self._run.sender.close_validation()

    def close_validation(self, values: Mapping[str, Any], step: int) -> bool:
        """Hold the values that have not been seen for these very weights. Returns whether there were any."""
        self.leave_validation()
        moment = [self._position.epoch, step]
        new = {name: value for name, value in values.items() if self._validated.get(name) != moment}
        if not self.is_training or not step or not new:
            return False
        self._validated |= dict.fromkeys(new, moment)
        self.hold(new)
        return True

    def add_side_row(self, values: Mapping[str, Any]) -> None:
        """A row of its own, for an evaluation on training or test data."""
        if self.is_running and not self.is_starting:
            held = self._held
            self._held = {}
            self.hold(values)
            self.add_row(mid_epoch=self.in_epoch, names_complete=False)
            self._held = held

    def comes_from_validation(self, name: str) -> bool:
        return name in self._validated

    def add_row(self, mid_epoch: bool, names_complete: bool = True) -> None:
        run = self._run
        values = reduce_means(run.ranks, {name: Mean(value) for name, value in self._held.items()})
        self._held = {}
        if not values:
            return
        all_known = names_complete and (bool(self._validated) or not self._validates)
        is_first_full_row = all_known and not run.roster.metrics_are_known
        if is_first_full_row:
            run.sender.expect(evolve(run.state.metrics.expected, awaits_validation=False))
        run.report(values, mid_epoch)
        if is_first_full_row:
            run.roster.check_metrics()

    # The host's checkpoints

    def warn_if_averaging(self, chooser: str) -> None:
        """Call this at a validation by which the host's `chooser` picks its best checkpoint."""
        if self._run.sender.access.averaged_weights and not self._has_warned_of_the_average:
            self._has_warned_of_the_average = True
            warn(
                f"{chooser} picks a checkpoint by the score of the averaged weights, but {self._run.sender.host.name} "
                "stores and reloads the live ones. For the weights that earned the score, use "
                "load_weights(path, averaged=True), or add the hook KeepBest()."
            )

    def on_first_rank(self, function: Callable[[], None]) -> None:
        """Once all ranks are here, and while they wait."""
        self._run.ranks.gather(None)
        self._run.ranks.on_first(function)

    def state_dict(self) -> dict[str, Any]:
        return self._run.snapshots.own() | {"held": dict(self._held), "validated": dict(self._validated)}

    def storable_state(self) -> dict[str, Any]:
        """The same for a file: an error names any state that could not be loaded safely."""
        from hooklib.backend.checkpoints.storable import storable

        state: dict[str, Any] = storable(self.state_dict())
        return state

    def resume(self, state: Mapping[str, Any] | None, step: int) -> None:
        """Take the state from the host's checkpoint, which is at `step`."""
        if state is not None:
            self._run.load(state, "The hooks' state in the checkpoint")
            self._held = dict(state["held"])
            self._validated = dict(state["validated"])
        elif step:
            warn("The checkpoint holds no state of hooklib's, so the hooks and the history start afresh.")
            self._position.jump_to(step)


class HasRun:
    """A callback whose run is made when training starts."""

    _latest: Bridge | None = None

    @property
    def run(self) -> Run:
        """The run of the latest training."""
        return self._bridge.run

    @property
    def _bridge(self) -> Bridge:
        if self._latest is None:
            raise AttributeError("The callback has no run until training starts.")
        return self._latest

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}
