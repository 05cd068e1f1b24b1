"""The limits of a `fit`, and when it validates and reports."""

from __future__ import annotations

import math
from collections.abc import Iterator

from attrs import field, frozen, validators

from hooklib.core import checks
from hooklib.run.state.position import Position
from hooklib.train.data.batches import no_batches

_COUNT = validators.optional(lambda plan, attribute, value: checks.whole_number(attribute.name, value, at_least=1))


@frozen
class Plan:
    max_epochs: int | None = field(validator=_COUNT)
    max_steps: int | None = field(validator=_COUNT)
    validate_every: int | None = field(validator=_COUNT)
    validate_unit: str | None
    report_every: int | None = field(validator=_COUNT)
    has_validation: bool

    def __attrs_post_init__(self) -> None:
        if self.max_epochs is None and self.max_steps is None:
            raise ValueError("fit needs a limit: pass max_epochs or max_steps.")
        if self.validate_unit is not None:
            checks.choice("validate_unit", self.validate_unit, ("epoch", "step"))
        if not self.has_validation and (self.validate_every or self.validate_unit):
            raise ValueError("There is no validation data to schedule. Pass it: fit(train, val, ...).")
        if self.max_steps and self.validate_every and not self.validate_unit:
            raise ValueError("With max_steps, say what validate_every counts: validate_unit='step' or 'epoch'.")

    def check_lasts(self, train: object, val: object, position: Position) -> None:
        """Refuse an iterator that would be needed a second time."""
        epochs = (self.max_epochs or 1) - position.epochs_done
        if isinstance(train, Iterator) and epochs > 1 and self.max_steps is None:
            raise no_batches("From its second epoch on, the training data")
        if isinstance(val, Iterator) and (epochs > (self.validate_every or 1) or self.validate_unit == "step"):
            raise no_batches("From the second validation on, the validation data")

    def is_reached(self, epochs_done: int, step: int) -> bool:
        return epochs_done >= (self.max_epochs or math.inf) or step >= (self.max_steps or math.inf)

    def validates_at(self, unit: str, count: int) -> bool:
        return (
            self.has_validation and unit == (self.validate_unit or "epoch") and count % (self.validate_every or 1) == 0
        )

    def reports_at(self, step: int) -> bool:
        return self.report_every is not None and step % self.report_every == 0

    def next_pause(self, step: int) -> float:
        """The first step after this one at which there is a row to add, or the limit."""
        periods = [self.report_every, (self.validate_every or 1) if self.validate_unit == "step" else None]
        return min([self.max_steps or math.inf, *((step // n + 1) * n for n in periods if n)])
