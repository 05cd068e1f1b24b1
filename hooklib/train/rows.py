"""The rows of a `fit`: when it validates and reports, and what the values will be called."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from attrs import field, frozen, validators

from hooklib.backend.data.batches import no_batches
from hooklib.backend.randomness import preserved_randomness
from hooklib.core import checks
from hooklib.core.errors import MetricNotFoundError, warn
from hooklib.core.events import WeightsNeeded
from hooklib.core.metrics import ExpectedMetrics
from hooklib.run.course import Course
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.state import Position
from hooklib.train.objective import Extras, reported
from hooklib.train.scores import Scores, batch_metrics
from hooklib.train.validation import Evaluator

_COUNT = validators.optional(lambda plan, attribute, value: checks.whole_number(attribute.name, value, at_least=1))
__tracebackhide__ = True


@frozen
class Plan:
    max_epochs: int | None = field(validator=_COUNT)
    max_steps: int | None = field(validator=_COUNT)
    validate_every: int | None = field(validator=_COUNT)
    validate_unit: str | None
    report_every: int | None = field(validator=_COUNT)
    has_validation: bool
    validate_first: bool = False

    def __attrs_post_init__(self) -> None:
        if self.max_epochs is None and self.max_steps is None:
            raise ValueError("fit needs a limit: pass max_epochs or max_steps.")
        if self.validate_unit is not None:
            checks.choice("validate_unit", self.validate_unit, ("epoch", "step"))
        if not self.has_validation and (self.validate_every or self.validate_unit or self.validate_first):
            raise ValueError("There is no validation data to schedule. Pass it: fit(train, val, ...).")
        if self.max_steps and self.validate_every and not self.validate_unit:
            raise ValueError("With max_steps, say what validate_every counts: validate_unit='step' or 'epoch'.")

    def check_lasts(self, train: object, val: object, position: Position) -> None:
        """Refuse an iterator that would be needed a second time."""
        epochs = (self.max_epochs or 1) - position.epochs_done
        if isinstance(train, Iterator) and epochs > 1 and self.max_steps is None:
            raise no_batches("From its second epoch on, the training data")
        if isinstance(val, Iterator) and (
            epochs > (self.validate_every or 1) or self.validate_unit == "step" or self.validate_first
        ):
            raise no_batches("From the second validation on, the validation data")

    def validates_at(self, unit: str, count: int) -> bool:
        return (
            self.has_validation and unit == (self.validate_unit or "epoch") and count % (self.validate_every or 1) == 0
        )

    def reports_at(self, step: int) -> bool:
        return self.report_every is not None and step % self.report_every == 0

    def next_row(self, step: int) -> float:
        """The first step after this one at which there is a row to add."""
        periods = [self.report_every, (self.validate_every or 1) if self.validate_unit == "step" else None]
        return min([(step // n + 1) * n for n in periods if n], default=math.inf)


class RowSchedule:
    """What is due follows from the counters, so a run that is interrupted before a row adds it when resumed."""

    def __init__(
        self,
        run: Lifecycle,
        plan: Plan,
        scores: Scores,
        evaluator: Evaluator,
        val: Any,
        course: Course,
        declared: Sequence[str],
    ) -> None:
        self._run = run
        self._position = run.position
        self._plan = plan
        self._scores = scores
        self._evaluator = evaluator
        self._course = course
        self._declared = declared  # names that hooks add
        self._sets = {} if val is None else evaluator.sets(val, "val_")
        self._validated = (0, 0)  # the epoch and the step of the last validation
        self._reported = 0  # the step of the last row
        self._warned = False
        self._expect(["loss"])

    @property
    def validation_data(self) -> list[Any]:
        return list(self._sets.values())

    def add_baseline(self) -> None:
        """A row of epoch 0, unless the run has begun. Its hooks leave the random streams as they were."""
        if self._plan.validate_first and not self._position.epoch and not self._run.history.rows:
            with preserved_randomness(self._run.access.device, model=self._run.model):
                self._add(validate=True, mid_epoch=False)

    def add_due_row(self) -> float:
        """Between two updates. Returns the step of the next row."""
        step = self._position.step
        validate = self._step_is_due()
        if validate or (self._plan.reports_at(step) and step != self._reported):
            self._add(validate, mid_epoch=True)
        return self._plan.next_row(step)

    def after_batches(self, whole_epoch: bool) -> None:
        epoch = self._position.epoch
        step = self._position.step
        epoch_is_due = whole_epoch and self._plan.validates_at("epoch", epoch) and self._validated != (epoch, step)
        is_final = self._course.is_in_the_last_epoch()
        self._add(epoch_is_due or self._step_is_due() or (is_final and self._is_stale()), mid_epoch=not whole_epoch)
        self.after_stop()

    def after_stop(self) -> None:
        """However a run stops, its last weights are validated."""
        if self._run.stopped and self._is_stale():
            self._add(validate=True, mid_epoch=False)

    def check_metrics(self, extras: Extras | None) -> None:
        """The first pass has shown what comes with the loss, so a misspelt metric can be refused now."""
        names = ["loss", *reported(extras)]
        self._expect(names)
        try:
            self._run.check_metrics()
        except MetricNotFoundError:
            lasting = {key: data for key, data in self._sets.items() if not isinstance(data, Iterator)}
            limit = 1 if batch_metrics(self._evaluator.metrics) == self._evaluator.metrics else None
            probed = self._evaluator(lasting, limit=limit)  # validation may give values that training does not
            self._expect(names, [*probed, *self._scores.names("train_")])
        else:
            return
        self._run.check_metrics()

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
        coming = [f"train_{name}" for name in [*names, *batch_metrics(metrics)]]
        coming += [prefix + name for prefix in self._sets for name in [*names, *metrics]]
        for handler in self._run.wants.handlers:
            for name in set(handler.routing.measures).intersection(coming):
                raise ValueError(f"{handler.label} measures {name!r}, which Trainer reports too. Give it another name.")
        self._run.expect(ExpectedMetrics(tuple(dict.fromkeys([*coming, *more, *self._declared])), metrics))

    def _add(self, validate: bool, mid_epoch: bool) -> None:
        position = self._position
        if self._run.pending.rollback:
            self._run.roll_back()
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
            self._run.report(values, mid_epoch, validated=validation)

    def _has_a_loss_that_may_be_rolled_back(self) -> bool:
        run = self._run
        return bool(run.wants[WeightsNeeded]) and any(run.ranks.maximum(not self._scores.means["loss"].is_finite()))

    def _validate(self) -> dict[str, float]:
        run = self._run
        if run.replicas:
            run.replicas.share_buffers(run.access.averaged_weights)
        between_batches = self._course.signals.check if run.ranks.size == 1 else lambda: None  # ranks validate unevenly
        try:
            with run.validation():
                return self._evaluator(self._sets, between_batches)
        except Exception:
            between_batches()  # the loader's workers may have died of a signal
            raise
