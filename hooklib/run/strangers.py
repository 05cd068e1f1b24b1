"""Noticing that a loop has gone over to an optimizer which the run was never given."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from hooklib.backend.wrappers import optimized
from hooklib.core.errors import RefusedError

_LONG_TURN = 100  # of another's updates in a row, inside an epoch

__tracebackhide__ = True


class Strangers:
    """Counts the steps that other optimizers make on the parameters of the run's own, since the last of those."""

    def __init__(self, own: list[Any]) -> None:
        self._tally = _Tally(own)
        self.stop: Callable[[], Any] = lambda: None
        if own:
            handle = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(self._tally.count)
            self.stop = weakref.finalize(self, handle.remove)

    def start_epoch(self) -> None:
        self._tally.has_worked = False
        self._tally.steps = 0

    def check(self, mid_epoch: bool) -> None:
        tally = self._tally
        if tally.steps >= _LONG_TURN or (tally.steps and not mid_epoch and not tally.has_worked):
            tally.steps = 0
            raise RefusedError(
                f"Another optimizer, a {tally.name}, now updates the parameters of the run's own, so its rates and "
                "checkpoints would be wrong. End the loop, call run.use(optimizer), and go on in a second loop. "
                "If the two take turns, give both to attach, in a dict."
            )


class _Tally:
    """torch holds it, so it holds nothing of the run but weakly."""

    def __init__(self, own: list[Any]) -> None:
        self.has_worked = False  # whether one of the run's own has, in this epoch
        self.steps = 0
        self.name = ""
        self._own = weakref.WeakSet(own)
        self._own_ids = {id(_stepping(optimizer)) for optimizer in own}
        self._overlaps: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def count(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if id(optimizer) in self._own_ids:
            self.has_worked = True
            self.steps = 0
        elif not sys.modules["torch"].compiler.is_compiling():
            if optimizer not in self._overlaps:
                self._overlaps[optimizer] = not set(optimized(optimizer)).isdisjoint(optimized(list(self._own)))
            if self._overlaps[optimizer]:
                self.steps += 1
                self.name = type(optimizer).__name__


def _stepping(optimizer: Any) -> Any:
    """The one whose `step` torch sees. That is the inner one, if a wrapper hands all its attributes on."""
    return getattr(optimizer.register_step_post_hook, "__self__", optimizer)
