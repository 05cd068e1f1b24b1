"""What happens around every optimizer step, in any loop: the optimizer events, clipping and skipping."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

from attrs import evolve

from hooklib.backend.replicas import Replicas
from hooklib.backend.wrappers import is_module
from hooklib.core.access import TrainingAccess
from hooklib.core.events import (
    BatchCompleted,
    GradientsClipped,
    GradientsUnscaled,
    OptimizerStepCompleted,
    OptimizerStepStarting,
)
from hooklib.run.diagnostics import SkipStreak
from hooklib.run.optimizers import Optimizers
from hooklib.run.rates import Rates
from hooklib.run.sender import Sender
from hooklib.run.state import RunState

OVERFLOW = "the scaled gradients overflowed"
__tracebackhide__ = True


class Updates:
    """A loop calls `prepare` when the true gradients are there, steps if told to, and calls `complete`.

    Args:
        members: The rates of the optimizers that make the update.
        replicas: Those that must follow a hook's freezing after each update.
        clip_norm: The loop's own limit, which a directive overrides.
    """

    def __init__(
        self,
        sender: Sender,
        state: RunState,
        optimizers: Optimizers,
        members: list[Rates],
        model: Any,
        replicas: Replicas | None,
        clip_norm: float | None = None,
    ) -> None:
        self.members = members
        self.optimizers = [rates.optimizer for rates in members]
        self._optimizers = optimizers
        self._first = members[0]
        self._rates = _JointRates(members) if len(members) > 1 else members[0]
        self.dropped_non_finite = False  # whether a hook skipped the last update, and its gradients were not finite
        self._sender = sender
        self._wants = sender.wants
        self._state = state
        self._position = state.position
        self._pending = state.pending
        self._model = model
        self._replicas = replicas
        self._clip_norm = clip_norm
        self.frozen = sender.access.frozen
        self._mode_watch = sender.mode_watch
        self._skips = SkipStreak("updates")
        self._model_order: dict[Any, int] = {}

    @property
    def are_routine(self) -> bool:
        """Whether the run goes on with updates and batches that no hook listens to, and that need no check."""
        wants = self._wants
        if wants[OptimizerStepCompleted] or wants[BatchCompleted] or wants.before_updates:
            return False
        return not (self._mode_watch.suspicion or self._replicas or self._state.stopped)

    def prepare(self, guard: bool = False, overflowed: Any = False) -> bool:
        """Whether to step. With `guard`, gradients that are not finite are never applied.

        `overflowed` is what a scaler has found, as a bool or a tensor.
        """
        if self._optimizers.counter is self._first:
            self._position.attempts += 1
        self.dropped_non_finite = False
        if self.frozen.is_relied_on:
            self.frozen.quick_check()
        if self._mode_watch.suspicion:
            self._mode_watch.check()
        if guard or self._clip_norm is not None or self._pending.concern_update or self._wants.before_updates:
            parameters = self._parameters()
            self._clip(parameters)
            if not self._may_step(parameters, guard, overflowed):
                return False
        self._rates.apply_cuts()
        return True

    def go_on(self, interrupted_at: type, guard: bool) -> bool:
        """The rest of `prepare`, from the event at which a hook raised."""
        parameters = self._parameters()
        if interrupted_at is GradientsUnscaled:
            self._clip(parameters)
        elif interrupted_at is GradientsClipped:
            self._sender.send(GradientsClipped)
        if not self._may_step(parameters, guard, overflowed=False):
            return False
        self._rates.apply_cuts()
        return True

    def announce(self) -> None:
        """The rest of `complete`, after a hook has raised."""
        self._sender.send(OptimizerStepCompleted)
        if self._replicas:
            self._replicas.follow_freezing()

    def complete(self, applied: bool) -> None:
        self._rates.undo_cuts(applied)
        if self._first.per_step:
            if self._pending.skip_scheduler:
                self._pending.scheduler_step_done()
            elif applied:
                self._rates.advance()
        if applied and self._optimizers.counter is self._first:
            self._position.stepped()
            for handler in self._wants[OptimizerStepCompleted]:
                if not (handler.gates and handler.gates[-1].sleeps_at(self._position.step)):
                    is_first = self._first is self._optimizers.first
                    self._sender.send(OptimizerStepCompleted, None if is_first else self._access())
                    break
        if self._replicas:
            self._replicas.follow_freezing()

    def _clip(self, parameters: list[Any]) -> None:
        """Show hooks the gradients, and clip them. The norm is taken anew each time, since any hook may edit them."""
        from hooklib.backend import gradients

        if self._wants[GradientsUnscaled]:
            summary = MappingProxyType({"grad_norm": gradients.norm_of(parameters)})
            self._sender.send(GradientsUnscaled, self._access(), reduced_summary=summary)
        limit = self._pending.clip_limit(self._clip_norm)
        if limit is None and not self._wants[GradientsClipped]:
            return
        norm = gradients.norm_of(parameters)
        if limit is not None:
            gradients.clip(parameters, limit, norm)
        if self._wants[GradientsClipped]:
            self._sender.send(GradientsClipped, self._access(), max_norm=limit, total_norm=norm)

    def _may_step(self, parameters: list[Any], guard: bool, overflowed: Any) -> bool:
        """Give hooks their last word. If there is to be no step, the gradients are dropped."""
        from hooklib.backend import gradients

        def are_finite() -> bool:
            return bool(gradients.norm_of(parameters).isfinite() & (overflowed == 0))  # in one read

        skipped = False
        if self._wants[OptimizerStepStarting]:
            reason = self._pending.skip_reason
            if reason is None and guard and not are_finite():
                reason = OVERFLOW
            payload = {"skip_optimizer_step": reason is not None, "reason": reason}
            event = self._sender.send(OptimizerStepStarting, self._access(), **payload)
            skipped = event.skip_optimizer_step and reason is None  # through a changed copy
        skipped = skipped or self._pending.skip_reason is not None
        if skipped and self._optimizers.counter is self._first:
            self._skips.add(self._position.attempts, self._skipper())
        finite = are_finite() if guard or skipped else True
        self.dropped_non_finite = skipped and not finite
        self._pending.update_done()
        if skipped or not finite:
            gradients.drop_gradients(parameters)
        return finite and not skipped

    def _skipper(self) -> str:
        if self._pending.skip_reason is not None:
            return self._pending.skipper
        return " or ".join(handler.name for handler in self._wants[OptimizerStepStarting])

    def _access(self) -> TrainingAccess:
        """Of several optimizers, each sends its events with itself as `event.optimizer`."""
        if self._first is self._optimizers.first:
            return self._sender.access
        name = next(name for name, rates in self._optimizers.by_name.items() if rates is self._first)
        changes = {"optimizer": self._first.optimizer, "optimizers": (self._first.optimizer,), "optimizer_name": name}
        return evolve(self._sender.access, real_rates=self._first.real, **changes)

    def _parameters(self) -> list[Any]:
        """The optimizers' parameters in the model's order, in which a hand-written loop sums their norms."""
        groups = [group for rates in self.members for group in rates.optimizer.param_groups]
        parameters = [parameter for group in groups for parameter in group["params"]]
        if len(groups) == 1 or not is_module(self._model):
            return parameters
        if not self._model_order:
            self._model_order = {parameter: index for index, parameter in enumerate(self._model.parameters())}
        return sorted(dict.fromkeys(parameters), key=lambda parameter: self._model_order.get(parameter, -1))


class _JointRates:
    """Those of several optimizers that make one update."""

    def __init__(self, members: list[Rates]) -> None:
        self._members = members

    def apply_cuts(self) -> None:
        for rates in self._members:
            rates.apply_cuts()

    def undo_cuts(self, applied: bool) -> None:
        for rates in self._members:
            rates.undo_cuts(applied)

    def advance(self) -> None:
        for rates in self._members:
            rates.advance()
