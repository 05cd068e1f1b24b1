"""What the adapters share: following a host whose epochs, values and checkpoints come in its own order."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from hooklib.core import checks
from hooklib.core.errors import warn
from hooklib.core.events import BatchCompleted
from hooklib.core.metrics import Catalog, is_bookkeeping
from hooklib.core.questions import EpochScope, ValidationScope
from hooklib.run.agreement import Mean, reduce_means
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.run import Run
from hooklib.run.state import load_state, own_state

STATE_KEY = "hooklib"
ADVICE = "it keeps the step to itself. Use hooklib.Trainer for this hook"


class Bridge:
    """Values are held until their row is complete, and travel in a checkpoint that is written meanwhile."""

    def __init__(self, lifecycle: Lifecycle, validates: bool) -> None:
        self.lifecycle, self.run = lifecycle, Run(lifecycle)
        self._held: dict[str, float] = {}
        self.validated: dict[str, list[int]] = {}  # by metric, the epoch and the host's step of its last value
        self._validates = validates
        self.fresh = True  # training has started or resumed, and no epoch has yet
        lifecycle.expect(Catalog(awaits_validation=validates))

    @property
    def in_epoch(self) -> bool:
        return self.lifecycle.running and self.lifecycle.position.in_epoch

    def begin(self, **access: Any) -> None:
        run, self.fresh = self.lifecycle, True
        if run.stopped:
            warn(f"The run has stopped, so there is nothing to resume: {run.history.stop_reason}")
        try:
            run.begin(tap=True, **access)
        except BaseException as error:
            run.finish(error=error)
            raise

    def start_epoch(self, number: int) -> None:
        """After a resume, this goes on with the epoch that was open, or else ends it first."""
        run, position = self.lifecycle, self.lifecycle.position
        if not run.running:
            raise ValueError("Another run has taken over this optimizer. Put all the hooks in one callback.")
        fresh, self.fresh = self.fresh, False
        if fresh and position.in_epoch and position.epoch == number:
            run.open_scope(EpochScope)
            return
        self.end_epoch()
        if not run.stopped:
            run.start_epoch(max(number, position.epoch + 1))

    def count_batch(self) -> None:
        self.lifecycle.position.batch += 1
        self.lifecycle.position.global_batch_step += 1

    def complete_batch(self, loss: Any) -> None:
        if self.lifecycle.routes[BatchCompleted]:
            self.lifecycle.send(BatchCompleted, loss=loss)

    def hold(self, values: Mapping[str, Any]) -> None:
        """Keep the scalars among these for the next row."""
        for name, value in values.items():
            is_scalar = checks.is_number(value) or math.prod(getattr(value, "shape", (0,))) == 1
            if is_scalar and not is_bookkeeping(name):
                self._held["train_loss" if name == "loss" else name] = float(value)

    def open_validation(self) -> None:
        if self.in_epoch and not self.fresh and not self.lifecycle.scopes.is_open(ValidationScope):
            self.lifecycle.open_scope(ValidationScope)

    def close_validation(self, values: Mapping[str, Any], step: int) -> bool:
        """Hold the values that have not been seen for these very weights. Returns whether there were any."""
        self.lifecycle.scopes.close(ValidationScope)
        moment = [self.lifecycle.position.epoch, step]
        new = {name: value for name, value in values.items() if self.validated.get(name) != moment}
        if not self.in_epoch or self.fresh or not step or not new:
            return False
        self.validated |= dict.fromkeys(new, moment)
        self.hold(new)
        return True

    def add_row(self, mid_epoch: bool, names_complete: bool = True) -> None:
        run, held, self._held = self.lifecycle, self._held, {}
        if values := reduce_means(run.ranks, {name: Mean(value) for name, value in held.items()}):
            all_known = names_complete and (bool(self.validated) or not self._validates)
            if all_known and not run.names_checked:
                run.expect(evolve(run.metrics.catalog, awaits_validation=False))
            run.report(values, mid_epoch)
            if all_known and not run.names_checked:
                run.check_names()

    def end_epoch(self) -> None:
        self.lifecycle.scopes.close(ValidationScope)
        if self.in_epoch:
            self.add_row(mid_epoch=False)
            self.lifecycle.end_epoch()

    def finish(self) -> None:
        run = self.lifecycle
        with run.finishing():
            if run.running:
                self.end_epoch()
                if not run.names_checked and run.position.epoch and not run.stopped:
                    run.check_names()
                run.settle()

    def state_dict(self) -> dict[str, Any]:
        return own_state(self.lifecycle) | {"held": dict(self._held), "validated": dict(self.validated)}

    def resume(self, state: Mapping[str, Any] | None, step: int) -> None:
        """Take the state from the host's checkpoint, which is at `step`."""
        if state is not None:
            load_state(self.lifecycle, state, "The hooks' state in the checkpoint")
            self._held, self.validated = dict(state["held"]), dict(state["validated"])
        elif step:
            warn("The checkpoint holds no state of hooklib's, so the hooks and the history start afresh.")
            self.lifecycle.position.step = self.lifecycle.position.attempts = step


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
