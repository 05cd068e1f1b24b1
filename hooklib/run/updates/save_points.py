"""Where, among the steps of someone else's loop, the saves that hooks have asked for are written."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hooklib.backend.wrappers import is_module
from hooklib.run.state.run_state import RunState

__tracebackhide__ = True


class SavePoints:
    """Right after an update, unless that would be half a round of several optimizers, or the loop goes by passes.

    A row in mid-epoch cannot be told from an epoch's last. So its save waits, and is written before the next update.
    """

    def __init__(self, state: RunState, model: Any, settle: Callable[[], None], has_rounds: bool) -> None:
        self._position = state.position
        self._orders = state.orders
        self._model = model
        self._settle = settle
        self._has_rounds = has_rounds
        self._stepped: set[int] = set()  # the optimizers of the round in hand
        self._buffers_at_the_row: list[Any] | None = None
        self._row_at = -1  # the count of attempted updates

    def note_row(self) -> None:
        self._stepped = set()
        self._buffers_at_the_row = None
        self._row_at = self._position.attempts
        if self._orders.is_unsettled:
            self._buffers_at_the_row = [buffer.clone() for buffer in self._buffers()]

    def before(self, optimizer: Any) -> None:
        ends_a_round = id(optimizer) in self._stepped
        if ends_a_round:
            self._stepped = set()
        at_the_row = self._buffers_at_the_row
        self._buffers_at_the_row = None
        if not self._orders.is_unsettled or self._position.passes:
            return
        if at_the_row is not None and self._position.reported and self._row_at == self._position.attempts:
            self._position.row_added(mid_epoch=True)
            self._settle_with(at_the_row)
        elif ends_a_round:
            self._settle()

    def after(self, optimizer: Any) -> None:
        if self._has_rounds:
            self._stepped.add(id(optimizer))
        elif self._orders.is_unsettled and not self._position.passes:
            self._settle()

    def _settle_with(self, values: list[Any]) -> None:
        """A forward pass has moved the buffers since."""
        if not values:
            self._settle()
            return
        from hooklib.backend import weights

        buffers = [buffer.data for buffer in self._buffers()]
        with weights.preserved_values(buffers):
            weights.assign(buffers, values)
            self._settle()

    def _buffers(self) -> list[Any]:
        return list(self._model.buffers()) if is_module(self._model) else []
