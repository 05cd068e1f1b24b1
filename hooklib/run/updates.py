"""What happens around every optimizer step, in any loop: the optimizer events, clipping and skipping."""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from attrs import evolve

from hooklib.backend.wrappers import is_module
from hooklib.core.events import GradientsClipped, GradientsUnscaled, OptimizerStepCompleted, OptimizerStepStarting
from hooklib.run.rates import Rates

if TYPE_CHECKING:
    from hooklib.run.lifecycle import Lifecycle

OVERFLOW = "the scaled gradients overflowed"
__tracebackhide__ = True


class Updates:
    """A loop calls `prepare` when the true gradients are there, steps if told to, and calls `complete`."""

    def __init__(self, run: Lifecycle, rates: Rates, clip_norm: float | None = None) -> None:
        self.run, self.rates, self.clip_norm = run, rates, clip_norm
        self.counts = rates is run.optimizers.first
        self.spoiled = False  # whether a hook skipped the last update, and its gradients were not finite
        self._order: dict[Any, int] = {}

    def prepare(self, guard: bool = False, overflowed: bool = False) -> bool:
        """Whether to step. With `guard`, gradients that are not finite are never applied."""
        run = self.run
        routes = run.routes
        run.position.attempts += self.counts
        self.spoiled = False
        if (
            guard
            or self.clip_norm is not None
            or run.orders.concern_update
            or routes[GradientsUnscaled]
            or routes[GradientsClipped]
            or routes[OptimizerStepStarting]
        ) and not self._examine(guard, overflowed):
            return False
        self.rates.lend()
        return True

    def complete(self, applied: bool) -> None:
        run, rates = self.run, self.rates
        rates.take_back(applied)
        if rates.per_step:
            if applied and not run.orders.skip_scheduler:
                rates.advance()
            run.orders.skip_scheduler = False
        if applied and self.counts:
            position = run.position
            position.step += 1
            position.reported = False
            if run.routes[OptimizerStepCompleted]:
                run.send(OptimizerStepCompleted)
        if run.replicas and len(run.optimizers.by_name) == 1:  # loops with several toggle parameters all the time
            run.replicas.follow_freezing()

    def _examine(self, guard: bool, overflowed: bool) -> bool:
        from hooklib.backend import gradients

        run, orders, routes, parameters = self.run, self.run.orders, self.run.routes, self._parameters()
        access = (
            run.access
            if self.counts
            else evolve(run.access, optimizer=self.rates.optimizer, real_rates=self.rates.real)
        )

        def norm() -> Any:  # taken anew each time, since any hook may have edited the gradients
            return gradients.total_norm(gradients.present(parameters))

        def send(kind: Any, **payload: Any) -> Any:
            return run.deliver(kind(access, run.identity(), **payload))

        if routes[GradientsUnscaled]:
            send(GradientsUnscaled, reduced_summary=MappingProxyType({"grad_norm": norm()}))
        limit = None if orders.no_clipping else self.clip_norm if orders.clip_norm is None else orders.clip_norm
        total = norm() if limit is not None or routes[GradientsClipped] else None
        if limit is not None and total is not None:
            gradients.clip(gradients.present(parameters), limit, total)
        if routes[GradientsClipped]:
            send(GradientsClipped, max_norm=limit, total_norm=total)
        vetoed = False
        if routes[OptimizerStepStarting]:
            reason = orders.skip_reason or (OVERFLOW if overflowed or (guard and not norm().isfinite()) else None)
            event = send(OptimizerStepStarting, skip_optimizer_step=reason is not None, reason=reason)
            vetoed = event.skip_optimizer_step and reason is None  # through a changed copy
        vetoed = vetoed or orders.skip_reason is not None
        finite = not overflowed and (not (guard or vetoed) or bool(norm().isfinite()))
        self.spoiled = vetoed and not finite
        orders.update_done()
        if vetoed or not finite:
            gradients.drop(parameters)
        return finite and not vetoed

    def _parameters(self) -> list[Any]:
        """The optimizer's parameters in the model's order, in which a hand-written loop sums their norms."""
        own = [parameter for group in self.rates.optimizer.param_groups for parameter in group["params"]]
        if len(self.rates.optimizer.param_groups) == 1 or not is_module(self.run.model):
            return own
        self._order = self._order or {p: index for index, p in enumerate(self.run.model.parameters())}
        return sorted(own, key=lambda parameter: self._order.get(parameter, -1))
