"""`Rows`: a row joins the history, the measures add to it, and then the other hooks hear of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

from attrs import define

from hooklib.backend.ranks import Ranks
from hooklib.core import events as e
from hooklib.core.dispatch.calling import Route, dispatch
from hooklib.core.dispatch.handler import Handler
from hooklib.core.metric_names import in_split, is_validation, read, set_of
from hooklib.core.metrics import as_number
from hooklib.run.optimizers import Optimizers
from hooklib.run.sender import Sender
from hooklib.run.state import RunState
from hooklib.run.unfinished import tried_again

__tracebackhide__ = True


@define
class _Row:
    """One that hooks have yet to hear of. It outlasts an error, for the next `fit` to finish."""

    values: dict[str, float]
    rates: Mapping[str, float]
    mid_epoch: bool
    measures: Route  # which have yet to run
    is_validation: bool  # and `ValidationCompleted` is still to be sent
    failed_at: Any = None  # the identity of the event at which the first of the measures raised


class Rows:
    def __init__(self, state: RunState, sender: Sender, optimizers: Optimizers, ranks: Ranks) -> None:
        self._state = state
        self._sender = sender
        self._optimizers = optimizers
        self._ranks = ranks
        self._row: _Row | None = None

    def add(self, values: Mapping[str, float], mid_epoch: bool, validated: Collection[str] | None) -> None:
        sender = self._sender
        sender.scored.add_row(values, validated)
        is_validated = e.ValidationCompleted not in sender.host.sends and any(map(is_validation, values))
        values = {**values, **self._take_measured(values)}
        rates = self._optimizers.columns(since_update=self._state.position.epoch_has_update)
        self._state.add_row(values, rates, mid_epoch)
        sender.update_access()
        self._row = _Row(values, rates, mid_epoch, sender.wants.row_measures, is_validated)
        self.finish()

    def finish(self) -> None:
        """Go on with the last row from where it was left."""
        row = self._row
        sender = self._sender
        if row is None:
            return
        if self._anyone_measures():
            self._run_measures(row)
        if row.is_validation and sender.wants[e.ValidationCompleted]:
            sender.send(e.ValidationCompleted, **_losses(row.values))
            self._extend(row, self._take_measured(row.values))
        row.is_validation = False
        if self._ranks.size > 1 and sender.wants["validation"]:
            sender.scored.agree(self._ranks)
        shown: Mapping[str, float] = MappingProxyType(row.values)
        left = shown
        if sender.wants[e.MetricsReported]:
            left = sender.send(e.MetricsReported, row=shown, mid_epoch=row.mid_epoch).row
        self._row = None
        if left is not shown:
            self._state.amend_row({name: as_number(name, value) for name, value in left.items()}, row.rates)
            sender.update_access()

    def forget(self) -> None:
        self._row = None

    def _anyone_measures(self) -> bool:
        agreement = self._sender.agreement
        return bool(self._sender.wants.measured_names or (agreement and agreement.anyone_measures))

    def _take_measured(self, values: Mapping[str, float]) -> dict[str, float]:
        return self._state.measured.take(values) if self._anyone_measures() else {}

    def _run_measures(self, row: _Row) -> None:
        """One at a time, so that each sees the values before it as all ranks have agreed them."""
        if self._sender.agreement:
            self._sender.agreement.agree((), [])  # for the clock
        while any(self._ranks.maximum(bool(row.measures))):
            self._ranks.on_each(lambda: self._run_next(row))
            self._extend(row, self._state.measured.take(row.values))

    def _run_next(self, row: _Row) -> None:
        if not row.measures:
            return
        sender = self._sender
        handler: Handler = tried_again(row.measures[0], row.failed_at) if row.failed_at else row.measures[0]
        shown = MappingProxyType(row.values)
        event = e.MetricsReported(sender.access, sender.identity(), row=shown, mid_epoch=row.mid_epoch)
        row.failed_at = event.identity
        dispatch((handler,), event, [])
        row.failed_at = None
        row.measures = row.measures[1:]

    def _extend(self, row: _Row, values: Mapping[str, float]) -> None:
        if values:
            row.values = {**row.values, **values}
            self._state.amend_row(row.values, row.rates)
            self._sender.update_access()


def _losses(values: Mapping[str, float]) -> dict[str, Any]:
    """The payload of `ValidationCompleted`, from a row."""
    overall = in_split("val", "loss", values)
    losses = [name for name in values if is_validation(name) and read(name).words[-1:] == ("loss",)]
    by_set = {set_of(name): values[name] for name in losses if read(name).words != ("loss",)}
    if overall:
        return {"total_loss": values[overall], "target_losses": by_set}
    return {"total_loss": sum(by_set.values()) if by_set else None, "target_losses": by_set}
