"""A short way through a host's updates, for as long as they concern no hook."""

from __future__ import annotations

from typing import Any

from hooklib.backend.wrappers import Arguments, with_closure
from hooklib.run.step_hooks import StepHooks

__tracebackhide__ = True


class CalmStepHooks(StepHooks):
    """For a host's only optimizer, without a scaler. In a calm, an update is just counted and given its rates.

    A calm begins after an update that went the ordinary way. Any order ends it, and so does an epoch's end. Whatever
    else could make `Updates.are_routine` false must call `Pending.stir`.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._frozen = self._updates.frozen

    def before(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if not self._pending.is_calm:
            return super().before(optimizer, args, kwargs)
        has_arguments = kwargs or (len(args) > 1 and args[1] is not None)
        if has_arguments and (changed := with_closure(args, kwargs, self._preparing)):
            return changed
        self._prepare(optimizer)
        return None

    def after(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._pending.is_calm and self._applied:
            rates = self._rates
            rates.undo_cuts(applied=True)
            if rates.per_step:
                rates.advance()
            self._position.stepped()
            return
        super().after(optimizer, args, kwargs)
        if self._updates.are_routine and self._position.in_epoch and not (self._blocked or self._owners.lost):
            self._pending.calm_down()

    def _prepare(self, optimizer: Any) -> None:
        if not self._pending.is_calm or hasattr(optimizer, "found_inf"):
            super()._prepare(optimizer)
            return
        self._position.attempts += 1
        if self._frozen.is_relied_on:
            self._frozen.quick_check()
        self._rates.apply_cuts()
        self._applied = True
