"""Driving a run from inside someone else's `optimizer.step()`."""

from __future__ import annotations

import functools
import itertools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from hooklib.backend.wrappers import Arguments, optimized, with_closure
from hooklib.run.optimizers import Optimizers
from hooklib.run.rates import Rates
from hooklib.run.roster import HookOwners
from hooklib.run.state import Phase, RunState
from hooklib.run.updates import Updates

_BETWEEN = Phase.BETWEEN
_REMEDY = "A list of optimizers is one update. For optimizers that step on their own, as in a GAN, pass a dict by name."
__tracebackhide__ = True


class Listener(Protocol):
    """A loop of the user's own, as its optimizers see it. It is called only while the flags ask for that."""

    looks_before: bool
    looks_after: bool

    def before_update(self, optimizer: Any, has_closure: bool) -> None: ...

    def after_update(self, updates: Updates) -> None: ...


class StepHooks:
    """The two hooks on an optimizer's `step`. They cannot cancel it, so a skipped step runs without gradients.

    Args:
        ensure_epoch: Starts an epoch if none is open.
        listener: None in a host, whose adapter saves between updates.
        joint: For an optimizer in a list, what they share.
    """

    def __init__(
        self,
        rates: Rates,
        optimizers: Optimizers,
        updates: Updates,
        state: RunState,
        owners: HookOwners,
        scaler: Any,
        ensure_epoch: Callable[[], None],
        listener: Listener | None,
        joint: JointUpdate | None,
    ) -> None:
        self._updates = updates
        self._position = state.position
        self._pending = state.pending
        self._owners = owners
        self._scaler = scaler
        self._ensure_epoch = ensure_epoch
        self._rates = rates
        self._start_turn = optimizers.start_turn if optimizers.take_turns else None
        self._listener = listener
        self._joint = joint
        self._applied = False
        self._blocked = False
        optimizer = rates.optimizer
        hooks = _OutermostOnly(self) if _may_nest(optimizer) else self
        self._handles = (optimizer.register_step_pre_hook(hooks.before), optimizer.register_step_post_hook(hooks.after))

    def block(self, blocked: bool) -> None:
        """While it is blocked, a step does nothing."""
        self._blocked = blocked
        self._pending.stir()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._rates.undo_cuts(applied=False)

    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if self._blocked:
            optimizer.zero_grad()
            return with_closure(args, kwargs, functools.partial(_without_gradients, optimizer))
        if self._position.phase is _BETWEEN or self._owners.lost:
            self._ensure_epoch()
        if self._listener and self._listener.looks_before:
            self._listener.before_update(optimizer, _has_closure(args, kwargs))
        if self._start_turn:
            self._start_turn(self._rates)
        if self._joint:
            self._joint.before(optimizer, _has_closure(args, kwargs))
            return None
        has_arguments = kwargs or (len(args) > 1 and args[1] is not None)  # Accelerate passes None for the closure
        if has_arguments and (changed := with_closure(args, kwargs, self._preparing)):
            return changed
        self._prepare(optimizer)
        return None

    def after(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._blocked:
            return
        if self._joint is None:
            self._updates.complete(self._applied)
        elif not self._joint.after(optimizer):
            return
        if self._listener and (self._listener.looks_after or self._pending.has_pending):
            self._listener.after_update(self._updates)

    def _prepare(self, optimizer: Any) -> None:
        """A scaler shows in the run's `scaler`, or in what it has left on a fused optimizer."""
        if self._scaler is None and not hasattr(optimizer, "found_inf"):
            self._applied = self._updates.prepare()
            return
        from hooklib.backend import scalers

        fused_and_scaled = hasattr(optimizer, "found_inf")
        overflowed = fused_and_scaled and scalers.unscale_for_fused(optimizer)
        self._applied = self._updates.prepare(guard=fused_and_scaled or self._scaler is not None, overflowed=overflowed)
        if self._scaler is not None and not self._applied:
            scalers.hold_floor(self._scaler)

    def _preparing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """With a closure, the gradients exist only once the optimizer has called it."""
        self._applied = False
        if not self._rates.is_untouched:
            self._rates.apply_cuts()  # some optimizers read the rate before they call the closure
        is_first_call = True

        def wrapped() -> Any:
            nonlocal is_first_call
            loss = closure()
            if is_first_call:
                is_first_call = False
                self._prepare(self._rates.optimizer)
            return loss

        return wrapped


def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(callable, [*args[1:], kwargs.get("closure")]))


def _without_gradients(optimizer: Any, closure: Callable[[], Any]) -> Callable[[], Any]:
    def wrapped() -> Any:
        loss = closure()
        optimizer.zero_grad()
        return loss

    return wrapped


def _may_nest(optimizer: Any) -> bool:
    """Whether its `step` may call that of a base class. The root class has a `step` too."""
    return len([cls for cls in type(optimizer).__mro__ if "step" in vars(cls)]) > 2


class _OutermostOnly:
    """A subclass that calls super().step() fires the hooks twice."""

    def __init__(self, hooks: StepHooks) -> None:
        self._hooks = hooks
        self._frame: FrameType | None = None  # of the step in hand

    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        frame = sys._getframe(1)
        if self._frame is not None and _is_inside(frame, self._frame):
            return None
        self._frame = frame
        return self._hooks.before(optimizer, args, kwargs)

    def after(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if sys._getframe(1) is self._frame:
            self._frame = None
            self._hooks.after(optimizer, args, kwargs)


def _is_inside(frame: FrameType | None, outer: FrameType) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is outer


class JointUpdate:
    """The first optimizer to step prepares the update of all, and the last completes it."""

    def __init__(self, updates: Updates, scaler: Any) -> None:
        self._updates = updates
        self._scaler = scaler
        self._optimizers = [rates.optimizer for rates in updates.members]
        self._waiting: dict[Any, list[Any]] = {}  # those that have yet to step, each with the gradients that it had
        self._applied = False
        self._has_looked_for_a_scaler = scaler is not None

    def before(self, optimizer: Any, has_closure: bool) -> None:
        if has_closure:
            raise ValueError(
                f"{type(optimizer).__name__} was given a closure, with a backward pass of its own. {_REMEDY}"
            )
        if not self._waiting:
            self._prepare(optimizer)
        elif optimizer not in self._waiting:
            idle = type(next(iter(self._waiting))).__name__
            self._waiting = {}
            raise ValueError(f"{type(optimizer).__name__} steps a second time, and {idle} has not stepped. {_REMEDY}")
        elif _has_only_new_gradients(optimizer, self._waiting[optimizer]):
            self._waiting = {}
            raise ValueError(f"There was a backward pass between the optimizers' steps. {_REMEDY}")

    def after(self, optimizer: Any) -> bool:
        """Whether that has completed the update."""
        self._waiting.pop(optimizer, None)
        if self._waiting:
            return False
        self._updates.complete(self._applied)
        return True

    def _prepare(self, first: Any) -> None:
        coming = self._optimizers
        if self._scaler is None:
            self._refuse_a_hidden_scaler()
            self._applied = self._updates.prepare()
        else:
            from hooklib.backend import scalers

            overflowed = hasattr(first, "found_inf") and scalers.unscale_for_fused(first)
            others = [
                other for other in coming if other is not first and _has_gradients(other)
            ]  # a scaler steps no more
            coming = [first, *(other for other in others if scalers.unscale_ahead(self._scaler, other))]
            self._applied = self._updates.prepare(guard=True, overflowed=len(coming) <= len(others) or overflowed)
            if not self._applied:
                scalers.hold_floor(self._scaler)
        self._waiting = {optimizer: [parameter.grad for parameter in optimized(optimizer)] for optimizer in coming}

    def _refuse_a_hidden_scaler(self) -> None:
        if self._has_looked_for_a_scaler:
            return
        for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), 12):
            caller = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
            if hasattr(caller, "unscale_") and caller.is_enabled():  # type: ignore[union-attr]
                raise ValueError("A list of optimizers under a GradScaler needs attach(..., scaler=scaler).")
        self._has_looked_for_a_scaler = True


def _has_gradients(optimizer: Any) -> bool:
    return any(parameter.grad is not None for parameter in optimized(optimizer))


def _has_only_new_gradients(optimizer: Any, before: list[Any]) -> bool:
    pairs = [
        (parameter.grad, old)
        for parameter, old in zip(optimized(optimizer), before, strict=False)
        if parameter.grad is not None
    ]
    return bool(pairs) and all(grad is not old for grad, old in pairs)
