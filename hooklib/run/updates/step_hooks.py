"""Driving a run from inside someone else's `optimizer.step()`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from hooklib.run.delivery.claims import Claims
from hooklib.run.rates.optimizers import Optimizers
from hooklib.run.rates.rates import Rates
from hooklib.run.state.position import Phase
from hooklib.run.state.run_state import RunState
from hooklib.run.updates.joint import JointUpdate
from hooklib.run.updates.save_points import SavePoints
from hooklib.run.updates.updates import Updates

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_BETWEEN = Phase.BETWEEN
__tracebackhide__ = True


class StepHooks:
    """The two hooks on an optimizer's `step`. They cannot cancel it, so a skipped step runs without gradients.

    Args:
        ensure_epoch: Starts an epoch if none is open.
        save_points: None if the host settles between updates by itself.
        joint: For an optimizer in a list, what they share.
    """

    def __init__(
        self,
        rates: Rates,
        optimizers: Optimizers,
        updates: Updates,
        state: RunState,
        claims: Claims,
        scaler: Any,
        ensure_epoch: Callable[[], None],
        save_points: SavePoints | None,
        joint: JointUpdate | None,
    ) -> None:
        self._updates = updates
        self._position = state.position
        self._orders = state.orders
        self._claims = claims
        self._scaler = scaler
        self._ensure_epoch = ensure_epoch
        self._rates = rates
        self._note_turn = optimizers.note_turn if optimizers.take_turns else None
        self._save_points = save_points
        self._joint = joint
        self._frame: FrameType | None = None  # of the step in hand
        self._applied = False
        self._blocked = False
        optimizer = rates.optimizer
        # A subclass that calls super().step() fires the hooks twice. The root class has a `step` too.
        self._may_nest = len([cls for cls in type(optimizer).__mro__ if "step" in vars(cls)]) > 2
        self._handles = (optimizer.register_step_pre_hook(self._before), optimizer.register_step_post_hook(self._after))

    def block(self) -> None:
        """Make every later step do nothing."""
        self._blocked = True

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._rates.take_back(applied=False)

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if self._may_nest:
            frame = sys._getframe(1)
            if self._frame is not None and _is_inside(frame, self._frame):
                return None
            self._frame = frame
        if self._blocked:
            optimizer.zero_grad()
            return _with_closure(args, kwargs, lambda closure: lambda: (closure(), optimizer.zero_grad())[0])
        if self._position.phase is _BETWEEN or self._claims.lost:
            self._ensure_epoch()
        if self._save_points and (self._note_turn or self._orders.is_unsettled):
            self._save_points.before(optimizer)
        if self._note_turn:
            self._note_turn(self._rates)
        if self._joint:
            self._joint.before(optimizer, has_closure=any(map(callable, [*args[1:], kwargs.get("closure")])))
            return None
        if (len(args) > 1 or kwargs) and (changed := _with_closure(args, kwargs, self._preparing)):
            return changed
        if self._scaler is None and "found_inf" not in optimizer.__dict__:
            self._applied = self._updates.prepare()
        else:
            self._prepare_under_a_scaler(optimizer)
        return None

    def _after(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._may_nest:
            if sys._getframe(1) is not self._frame:
                return
            self._frame = None
        if self._blocked:
            return
        if self._joint is None:
            self._updates.complete(self._applied)
        elif not self._joint.after(optimizer):
            return
        if self._save_points and (self._note_turn or self._orders.is_unsettled):
            self._save_points.after(optimizer)

    def _prepare_under_a_scaler(self, optimizer: Any) -> None:
        """Whether there is one shows in the run's `scaler`, or in what it has left on a fused optimizer."""
        from hooklib.backend import scalers

        fused_and_scaled = hasattr(optimizer, "found_inf")
        overflowed = fused_and_scaled and scalers.unscale_for_fused(optimizer)
        self._applied = self._updates.prepare(guard=fused_and_scaled or self._scaler is not None, overflowed=overflowed)
        if self._scaler is not None:
            scalers.hold_floor(self._scaler)

    def _preparing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """With a closure, the gradients exist only once the optimizer has called it."""
        self._applied = False
        self._rates.lend()  # some optimizers read the rate before they call the closure
        is_first_call = True

        def wrapped() -> Any:
            nonlocal is_first_call
            loss = closure()
            if is_first_call:
                is_first_call = False
                self._prepare_under_a_scaler(self._rates.optimizer)
            return loss

        return wrapped


def _with_closure(args: tuple[Any, ...], kwargs: dict[str, Any], wrap: Callable[[Any], Any]) -> Arguments | None:
    """The arguments of `step` with their closure wrapped, or None if they have none."""
    if len(args) > 1 and callable(args[1]):
        return (args[0], wrap(args[1]), *args[2:]), kwargs
    return (args, kwargs | {"closure": wrap(kwargs["closure"])}) if kwargs.get("closure") else None


def _is_inside(frame: FrameType | None, outer: FrameType) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is outer
