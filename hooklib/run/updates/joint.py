"""A list of optimizers in someone else's loop: their steps are one update."""

from __future__ import annotations

import itertools
import sys
import traceback
from typing import Any

from hooklib.backend.wrappers import optimized
from hooklib.run.updates.updates import Updates

_REMEDY = "A list of optimizers is one update. For optimizers that step on their own, as in a GAN, pass a dict by name."

__tracebackhide__ = True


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
            coming = [one for one in coming if one is first or scalers.unscale_ahead(self._scaler, one)]
            self._applied = self._updates.prepare(
                guard=True, overflowed=overflowed or len(coming) < len(self._optimizers)
            )
            scalers.hold_floor(self._scaler)
        self._waiting = {one: [parameter.grad for parameter in optimized(one)] for one in coming}

    def _refuse_a_hidden_scaler(self) -> None:
        if self._has_looked_for_a_scaler:
            return
        for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), 12):
            caller = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
            if hasattr(caller, "unscale_") and caller.is_enabled():  # type: ignore[union-attr]
                raise ValueError("A list of optimizers under a GradScaler needs attach(..., scaler=scaler).")
        self._has_looked_for_a_scaler = True


def _has_only_new_gradients(optimizer: Any, before: list[Any]) -> bool:
    pairs = [(one.grad, old) for one, old in zip(optimized(optimizer), before, strict=False) if one.grad is not None]
    return bool(pairs) and all(grad is not old for grad, old in pairs)
