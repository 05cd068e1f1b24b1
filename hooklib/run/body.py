"""The body of a user's loop: which part of it is running, what has happened there, and its losses."""

from __future__ import annotations

import enum
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hooklib.backend.waiting import WaitingGradients
from hooklib.core import checks
from hooklib.core.events import STEP_EVENTS, BatchCompleted, LossComputed
from hooklib.core.metrics import Mean
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.loop_events import LoopEvents
from hooklib.run.updates import Updates

if TYPE_CHECKING:
    from hooklib.backend.means import Means

__tracebackhide__ = True


class Section(enum.Enum):
    OUTSIDE = "in no epoch's body"
    TOP = "in an epoch's body before run.batches, or in all of a plain one"
    BETWEEN = "between two passes"
    PASS = "in a pass of run.batches or run.steps"
    BOTTOM = "in an epoch's body after run.batches"


_BETWEEN = Section.BETWEEN  # an enum's members are slow to look up
_PASS = Section.PASS


class Body:
    def __init__(self, run: Lifecycle, events: LoopEvents) -> None:
        self.section = Section.OUTSIDE
        self.has_updated = False  # in this section, as are the next three
        self.reports = 0
        self.is_reported = False  # since its last update
        self.losses: list[tuple[Any, Any]] = []  # each with its weight
        self.parts: tuple[Any, Any] = (None, None)  # the inputs and the targets of the pass's batch
        self.weight: Any = None  # and what it counts for
        self.was_left = False  # whether a `break` or an exception has left the pass
        self.reports_to_repeat = 0  # which the saved run had made, in the part of the body that runs again
        self.reports_in_mid_epoch = False  # whether it has been seen to, between two passes of a plain epoch
        self.counts_batches = not set(events.emits).intersection(STEP_EVENTS)  # under `run.steps`, or else `emit` does
        self.passes_are_steps = False  # in a loop by steps that has no optimizer to count them
        self.mean = LossMean()
        self._pass_has_updated = False  # the last one
        self._waited_at_the_report = False  # whether gradients did, at the last
        self._run = run
        self._wants = run.wants
        self._events = events
        self._completes_batches = BatchCompleted not in events.emits
        self._loss_type: Any = None  # of the last one, which was a tensor
        self.follow_the_optimizers()
        run.rollbacks.follow(self.mean.drop_non_finite)

    def follow_the_optimizers(self) -> None:
        """Any gradients that are there are not for them."""
        optimizers = [rates.optimizer for rates in self._run.optimizers if rates.sees_updates]
        self.gradients = WaitingGradients(optimizers)
        self._has_rounds = self._run.optimizers.take_turns
        if self._run.phases.ended:
            self.gradients.spend(optimizers)

    def enter(self, section: Section) -> None:
        self.section = section
        self.has_updated = False
        self.reports = 0
        self.is_reported = False

    def start_passes(self) -> None:
        self.enter(Section.BETWEEN)
        self.losses = []
        self.was_left = False
        self._pass_has_updated = False

    def start_pass(self) -> None:
        self.section = _PASS
        self.was_left = False
        if self.passes_are_steps:
            self._run.position.attempted()
            self._run.position.stepped()
            self.has_updated = True

    def end_pass(self) -> None:
        losses = self.losses
        self.losses = []
        self.parts = (None, None)
        self.reports_to_repeat = 0
        self._pass_has_updated = self.has_updated
        if not (losses or self.has_updated):
            self.gradients.all_are_spent = False
        self.section = _BETWEEN
        self.has_updated = self.is_reported = False
        self.reports = 0
        if not self._events.is_checked and self._pass_has_updated:
            self._events.check()
        if self._wants[BatchCompleted] and self._completes_batches:
            loss, weight = _mean_of(losses) if losses else (None, self.weight)
            self._run.sender.send(BatchCompleted, loss=loss, weight=weight)

    def end_epoch(self) -> None:
        if self.section is Section.TOP and self.is_reported and not self._waited_at_the_report:
            self.reports_in_mid_epoch |= self.gradients.may_wait()  # so a backward pass has followed it
        self.enter(Section.OUTSIDE)
        self.reports_to_repeat = 0

    def is_inside_an_update(self) -> bool:
        """Whether a loop with passes has yet to make the update that it has begun."""
        return not self.has_updated if self.section is _PASS else self.section is _BETWEEN and self.gradients_wait()

    def has_trained(self) -> bool:
        """Whether the pass in hand has got as far as a loss or an update."""
        return self.has_updated or bool(self.losses)

    def gradients_wait(self) -> bool:
        """Whether an update is under way, between two passes. Once a hook ends the epoch, nothing waits for it."""
        run = self._run
        return not (self._pass_has_updated or run.stopped or run.pending.end_epoch) and self.gradients.may_wait()

    def count_update(self, updates: Updates) -> None:
        if self.is_reported and self.has_updated and self.section is Section.TOP:
            self.reports_in_mid_epoch = True
        self.has_updated = True
        self.is_reported = False
        if self.losses and not self._has_rounds:
            self.gradients.all_are_spent = True  # until the next `run.loss`, or a pass without one
        else:
            self.gradients.spend(updates.optimizers)
        if updates.dropped_non_finite:
            self.mean.drop_non_finite()

    def count_report(self) -> None:
        self.reports += 1
        self.is_reported = True
        self._waited_at_the_report = self.gradients.may_wait()

    def add_loss(self, loss: Any, weight: Any) -> Any:
        """Returns the loss as hooks have left it."""
        if type(loss) is not self._loss_type or loss.ndim:
            loss = _as_a_scalar(loss)
            self._loss_type = type(loss)
            self._events.add(LossComputed, BatchCompleted)
        if weight is not None:
            weight = _checked(weight)
        elif hasattr(self.weight, "to"):
            weight = self.weight.to(loss.device, non_blocking=True)
        else:
            weight = self.weight or 1
        self.gradients.all_are_spent = False
        backward_loss = loss
        if self._wants[LossComputed]:
            inputs, targets = self.parts
            event = self._run.sender.send(LossComputed, loss=loss, backward_loss=loss, inputs=inputs, targets=targets)
            loss = event.loss
            backward_loss = event.backward_loss
        kept = loss.data.clone()  # the loop may divide it in place, and it may own a large buffer
        self.losses.append((kept, weight))
        self.mean.add(kept, weight)
        return backward_loss


class LossMean:
    """The weighted mean of the losses since the last row. They stay on their device until then."""

    def __init__(self) -> None:
        self._means: Means | None = None

    def add(self, loss: Any, weight: Any) -> None:
        (self._means or self._start(loss.device))["loss"].add(loss, weight)

    def is_empty(self) -> bool:
        return self._means is None or self._means["loss"].is_empty()

    def is_finite(self) -> bool:
        return self._means is None or self._means["loss"].is_finite()

    def take(self) -> Mean | None:
        return self._means.take().get("loss") if self._means else None

    def drop_non_finite(self) -> None:
        if self._means:
            self._means.drop_non_finite()

    def state_dict(self) -> dict[str, Any] | None:
        return self._means.state_dict() if self._means else None

    def load_state_dict(self, saved: Mapping[str, Any] | None, device: Any) -> None:
        self._means = None
        if saved:
            self._start(device).load_state_dict(saved)

    def _start(self, device: Any) -> Means:
        from hooklib.backend.means import Means

        self._means = Means(device)
        return self._means


def _as_a_scalar(loss: Any) -> Any:
    if "torch" not in sys.modules or not isinstance(loss, sys.modules["torch"].Tensor):
        raise TypeError(f"run.loss takes the loss as a tensor, not a {type(loss).__name__}. Leave out .item().")
    if loss.numel() != 1:
        raise ValueError(f"The loss must be a scalar, but has the shape {tuple(loss.shape)}. Reduce it with .mean().")
    return loss.reshape(()) if loss.ndim else loss


def _checked(weight: Any) -> Any:
    if not hasattr(weight, "detach"):
        return weight if type(weight) is int and weight >= 0 else checks.number("run.loss's weight", weight)
    if weight.numel() != 1:
        raise ValueError(f"run.loss's weight must be one number, but has the shape {tuple(weight.shape)}. Sum it.")
    return weight.detach().reshape(()).float().clone()


def _mean_of(losses: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    if len(losses) == 1:
        return losses[0]
    total = sum(weight for _, weight in losses)
    return sum(loss * weight for loss, weight in losses) / (total + (total == 0)), total
