"""The rows of a `fit`: which are due, and what they will be called."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from hooklib.core.errors import MetricNotFoundError, warn
from hooklib.core.metrics import Catalog
from hooklib.core.questions import ValidationScope
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.signals import Signals
from hooklib.train.objective import Extras, reported
from hooklib.train.plan import Plan
from hooklib.train.scores import Scores
from hooklib.train.validation import Evaluator

__tracebackhide__ = True


class Rows:
    """What is due follows from the counters, so a run that is interrupted before a row adds it when resumed."""

    def __init__(
        self, run: Lifecycle, plan: Plan, scores: Scores, evaluator: Evaluator, val: Any, signals: Signals
    ) -> None:
        self.run, self.plan, self.scores, self.evaluator, self.signals = run, plan, scores, evaluator, signals
        self.sets = {} if val is None else evaluator.sets(val, "val_")
        self._validated = (0, 0)  # the epoch and the step of the last validation
        self._reported = 0  # the step of the last row
        self._warned = False
        self._expect(["loss", *evaluator.metrics])

    def after_update(self) -> None:
        step = self.run.position.step
        if self._step_is_due() or (self.plan.reports_at(step) and step != self._reported):
            self._add(validate=self._step_is_due(), mid_epoch=True)

    def after_batches(self, whole_epoch: bool) -> None:
        position = self.run.position
        by_epoch = whole_epoch and self.plan.validates_at("epoch", position.epoch)
        by_epoch = by_epoch and self._validated != (position.epoch, position.step)
        is_final = self.run.stopped or self.plan.is_reached(position.epoch, position.step)
        self._add(validate=by_epoch or self._step_is_due() or (is_final and self._is_stale()), mid_epoch=False)
        self.after_stop()

    def after_stop(self) -> None:
        """However a run stops, its last weights are validated."""
        if self.run.stopped and self._is_stale():
            self._add(validate=True, mid_epoch=False)

    def check_names(self, extras: Extras | None) -> None:
        """The first pass has shown what comes with the loss, so a misspelt metric can be refused now."""
        names = ["loss", *reported(extras), *self.evaluator.metrics]
        self._expect(names)
        try:
            self.run.check_names()
        except MetricNotFoundError:
            lasting = {key: data for key, data in self.sets.items() if not isinstance(data, Iterator)}
            probed = self.evaluator(lasting, limit=1)  # validation may give values that training does not
            self._expect(names, [*probed, *self.scores.names("train_")])
        else:
            return
        self.run.check_names()

    def state_dict(self) -> dict[str, Any]:
        return {"validated": self._validated, "reported": self._reported}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._validated, self._reported = tuple(state["validated"]), state["reported"]

    def _step_is_due(self) -> bool:
        return self.plan.validates_at("step", self.run.position.step) and self._is_stale()

    def _is_stale(self) -> bool:
        return bool(self.sets) and self._validated[1] != self.run.position.step

    def _expect(self, names: list[str], more: list[str] | None = None) -> None:
        expected = [prefix + name for prefix in ("train_", *self.sets) for name in names]
        self.run.expect(Catalog(tuple(dict.fromkeys([*expected, *(more or ())])), self.evaluator.metrics))

    def _add(self, validate: bool, mid_epoch: bool) -> None:
        run, position, validation = self.run, self.run.position, {}
        if validate:
            if run.replicas:
                run.replicas.share_buffers()
            with run.scope(ValidationScope):
                validation = self.evaluator(self.sets, self.signals.check if run.ranks.size == 1 else lambda: None)
            self._validated = (position.epoch, position.step)
        values, self._reported = self.scores.take("train_") | validation, position.step
        if not math.isfinite(values.get("train_loss", 0)) and not self._warned:
            self._warned = True
            warn(
                f"train_loss is {values['train_loss']} at epoch {position.epoch}, step {position.step}. Lower the "
                "learning rate, set clip_norm, or add the hook SkipNonFinite() to leave such updates out."
            )
        if values:
            run.report(values, mid_epoch)
