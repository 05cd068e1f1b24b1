"""Driving a run from inside someone else's `optimizer.step()`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from hooklib.run.updates import Updates

__tracebackhide__ = True
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Tap:
    """A step hook cannot cancel a step, so a skipped one runs without gradients."""

    def __init__(self, updates: Updates) -> None:
        self._updates, self._run = updates, updates.run
        self._frame: FrameType | None = None  # of the step in hand
        self._applied = self.blocked = False
        optimizer = updates.rates.optimizer
        # A subclass that calls super().step() fires the hooks twice. The root class has a `step` too.
        self._may_nest = sum("step" in vars(cls) for cls in type(optimizer).__mro__) > 2
        self._handles = (optimizer.register_step_pre_hook(self._before), optimizer.register_step_post_hook(self._after))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._updates.rates.take_back(applied=False)

    def _before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        run = self._run
        if self._may_nest:
            frame = sys._getframe(1)
            if self._frame is not None and _is_inside(frame, self._frame):
                return None
            self._frame = frame
        if self.blocked:
            optimizer.zero_grad()
            return None
        if run.claims.lost or not run.position.in_epoch:
            run.ensure_epoch()
        if (len(args) > 1 and callable(args[1])) or (kwargs and kwargs.get("closure")):
            self._applied = False
            self._updates.rates.lend()  # some optimizers read the rate before they call the closure
            if len(args) > 1:
                return (args[0], self._after_first_call(args[1], optimizer), *args[2:]), kwargs
            return args, kwargs | {"closure": self._after_first_call(kwargs["closure"], optimizer)}
        if run.scaler is None and "found_inf" not in optimizer.__dict__:
            self._applied = self._updates.prepare()
        else:
            self._prepare(optimizer)
        return None

    def _after(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._may_nest:
            if sys._getframe(1) is not self._frame:
                return
            self._frame = None
        if not self.blocked:
            self._updates.complete(self._applied)
            if self._run.has_folder and self._run.orders.saves:
                self._run.save_point()

    def _prepare(self, optimizer: Any) -> None:
        from hooklib.backend import scalers

        scaler, fused_and_scaled = self._run.scaler, hasattr(optimizer, "found_inf")
        overflowed = fused_and_scaled and scalers.unscale_for_fused(optimizer)
        self._applied = self._updates.prepare(guard=fused_and_scaled or scaler is not None, overflowed=overflowed)
        if scaler is not None:
            scalers.hold_floor(scaler)

    def _after_first_call(self, closure: Callable[[], Any], optimizer: Any) -> Callable[[], Any]:
        """With a closure, the gradients exist only once the optimizer has called it."""
        pending = [self._prepare]

        def wrapped() -> Any:
            loss = closure()
            if pending:
                pending.pop()(optimizer)
            return loss

        return wrapped


def _is_inside(frame: FrameType | None, outer: FrameType) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is outer
