"""The rows of a `fit`: which are due, and what they will be called."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hooklib.core.errors import MetricNotFoundError, warn
from hooklib.core.events import WeightsNeeded
from hooklib.core.metrics import ExpectedMetrics
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.saving.signals import Signals
from hooklib.train.plan import Plan
from hooklib.train.scoring.objective import Extras, reported
from hooklib.train.scoring.scores import Scores, batch_metrics
from hooklib.train.scoring.validation import Evaluator

__tracebackhide__ = True


class RowSchedule:
    """What is due follows from the counters, so a run that is interrupted before a row adds it when resumed."""

    def __init__(
        self,
        run: Lifecycle,
        plan: Plan,
        scores: Scores,
        evaluator: Evaluator,
        val: Any,
        signals: Signals,
        declared: Sequence[str],
    ) -> None:
        self._run = run
        self._position = run.state.position
        self._plan = plan
        self._scores = scores
        self._evaluator = evaluator
        self._signals = signals
        self._declared = declared  # names that hooks add
        self._sets = {} if val is None else evaluator.sets(val, "val_")
        self._validated = (0, 0)  # the epoch and the step of the last validation
        self._reported = 0  # the step of the last row
        self._warned = False
        self._expect(["loss"])

    @property
    def validation_data(self) -> list[Any]:
        return list(self._sets.values())

    def after_update(self) -> None:
        step = self._position.step
        validate = self._step_is_due()
        if validate or (self._plan.reports_at(step) and step != self._reported):
            self._add(validate, mid_epoch=True)

    def after_batches(self, whole_epoch: bool) -> None:
        epoch = self._position.epoch
        step = self._position.step
        epoch_is_due = whole_epoch and self._plan.validates_at("epoch", epoch) and self._validated != (epoch, step)
        is_final = self._run.state.stopped or self._plan.is_reached(epoch, step)
        self._add(epoch_is_due or self._step_is_due() or (is_final and self._is_stale()), mid_epoch=False)
        self.after_stop()

    def after_stop(self) -> None:
        """However a run stops, its last weights are validated."""
        if self._run.state.stopped and self._is_stale():
            self._add(validate=True, mid_epoch=False)

    def check_metrics(self, extras: Extras | None) -> None:
        """The first pass has shown what comes with the loss, so a misspelt metric can be refused now."""
        names = ["loss", *reported(extras)]
        self._expect(names)
        try:
            self._run.roster.check_metrics()
        except MetricNotFoundError:
            lasting = {key: data for key, data in self._sets.items() if not isinstance(data, Iterator)}
            limit = 1 if batch_metrics(self._evaluator.metrics) == self._evaluator.metrics else None
            probed = self._evaluator(lasting, limit=limit)  # validation may give values that training does not
            self._expect(names, [*probed, *self._scores.names("train_")])
        else:
            return
        self._run.roster.check_metrics()

    def state_dict(self) -> dict[str, Any]:
        return {"validated": self._validated, "reported": self._reported}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._validated = tuple(state["validated"])
        self._reported = state["reported"]

    def _step_is_due(self) -> bool:
        return self._plan.validates_at("step", self._position.step) and self._is_stale()

    def _is_stale(self) -> bool:
        """Whether the weights have changed since they were validated."""
        return bool(self._sets) and self._validated[1] != self._position.step

    def _expect(self, names: Sequence[str], more: Sequence[str] = ()) -> None:
        metrics = self._evaluator.metrics
        own = [f"train_{name}" for name in [*names, *batch_metrics(metrics)]]
        own += [prefix + name for prefix in self._sets for name in [*names, *metrics]]
        for handler in self._run.sender.table.handlers:
            for name in set(handler.routing.measures).intersection(own):
                raise ValueError(f"{handler.label} measures {name!r}, which Trainer reports too. Give it another name.")
        self._run.sender.expect(ExpectedMetrics(tuple(dict.fromkeys([*own, *more, *self._declared])), metrics))

    def _add(self, validate: bool, mid_epoch: bool) -> None:
        position = self._position
        if self._run.state.orders.rollback:
            self._run.rollbacks.carry_out()
        if validate or self._has_a_loss_that_may_be_rolled_back():
            self._run.need_weights()
        validation = self._validate() if validate else {}
        values = self._scores.take("train_") | validation
        self._reported = position.step
        if validate:
            self._validated = (position.epoch, position.step)
        if not math.isfinite(values.get("train_loss", 0)) and not self._warned:
            self._warned = True
            warn(
                f"train_loss is {values['train_loss']} at epoch {position.epoch}, step {position.step}. Lower the "
                "learning rate, set clip_norm, or add the hook SkipNonFinite() to leave such updates out."
            )
        if values:
            self._run.report(values, mid_epoch)

    def _has_a_loss_that_may_be_rolled_back(self) -> bool:
        run = self._run
        return bool(run.sender.wants[WeightsNeeded]) and any(
            run.ranks.maximum(not self._scores.means["loss"].is_finite())
        )

    def _validate(self) -> dict[str, float]:
        run = self._run
        if run.replicas:
            run.replicas.share_buffers()
        between_batches = self._signals.check if run.ranks.size == 1 else lambda: None  # ranks validate unevenly
        try:
            with run.sender.validation():
                return self._evaluator(self._sets, between_batches)
        except Exception:
            between_batches()  # the loader's workers may have died of a signal
            raise
