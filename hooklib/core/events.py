"""Events: what a hook is told. They are built on the hot path, so they carry no validators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from attrs import evolve, field, frozen

from hooklib.core.access import EMPTY, StepIdentity, TrainingAccess
from hooklib.core.metrics import Metrics
from hooklib.core.text.reprs import also_takes

if TYPE_CHECKING:
    from pathlib import Path

    from torch import Tensor
    from torch.optim import Optimizer

    from hooklib.run.history.history import History

CompletionReason = Literal["normal_completion", "stopped", "interrupted", "failed"]
Scope = Literal["run", "epoch", "batch", "validation"]


@frozen(eq=False, slots=False)
class TrainingEvent:
    """The base of all events. Subclass it, with `attrs.frozen`, for an event of your own.

    >>> event = EpochCompleted(TrainingAccess(metrics={"val_loss": 0.5}), StepIdentity(epoch=3))
    >>> event.epoch, event.metrics["val_loss"]
    (3, 0.5)
    """

    access: TrainingAccess = field(repr=False)
    identity: StepIdentity | None = None

    @property
    def epoch(self) -> int:
        """The epoch, from 1. It is 0 before the first."""
        return self.identity.epoch if self.identity else 0

    @property
    def step(self) -> int:
        """The number of updates really applied so far."""
        return self.identity.optimizer_step if self.identity else 0

    @property
    def model(self) -> Any:
        """The model that is trained."""
        return self.access.model

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer. Of several, the one that is stepping, or else the first. It is None in a run without one."""
        optimizer: Optimizer = self.access.optimizer
        return optimizer

    @functools.cached_property  # which, unlike a property, leaves the name free for a subclass's field
    def history(self) -> History:
        """The run's rows and journal so far."""
        history: History = self.access.history
        return history

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        """Those that make one update together: all of a list, or else just `optimizer`."""
        return self.access.optimizers or (() if self.optimizer is None else (self.optimizer,))

    @property
    def metrics(self) -> Mapping[str, float]:
        """The latest value of each metric."""
        return self.access.metrics

    @property
    def lr(self) -> float:
        """The first group's real rate."""
        if self.access.optimizer is None:
            raise ValueError("This run has no learning rate. Give it an optimizer: attach(..., optimizer=...).")
        if self.access.real_rates is None:
            return float(self.access.optimizer.param_groups[0]["lr"])
        if rates := self.access.real_rates():
            return rates[0]
        raise ValueError("This run has no learning rate: its optimizer chooses its own. Give the optimizer an lr.")


@frozen(eq=False, slots=False)
class ModelReady(TrainingEvent):
    """The run starts or goes on after a pause, or this hook has joined it. Hooks set themselves up here."""


@frozen(eq=False, slots=False)
class EpochStarted(TrainingEvent):
    """An epoch begins."""


@frozen(eq=False, slots=False, kw_only=True)
class BatchPrepared(TrainingEvent):
    """A batch is on the device.

    Args:
        inputs: What the model will be given. Several inputs make a tuple.
        targets: What the loss will compare the outputs with.
        metadata: What else the loop knows. From `Trainer`: `is_last`, true for an epoch's last batch.
    """

    inputs: Any = None
    targets: Any = None
    metadata: Mapping[str, Any] = EMPTY


@frozen(eq=False, slots=False, kw_only=True)
class ForwardCompleted(TrainingEvent):
    """The model has run.

    Args:
        outputs: What it returned.
        captures: By module name, the activations that hooks asked for with `capture`.
    """

    outputs: Any = None
    captures: Mapping[str, Any] = EMPTY


@frozen(eq=False, slots=False, kw_only=True)
class LossComputed(TrainingEvent):
    """The loss is known.

    Args:
        loss: The batch's loss.
        backward_loss: The loss weighted for accumulation. It follows a new `loss`.
        outputs: What the model returned.
        targets: The batch's targets.
        inputs: The batch's inputs.
        divisor: What the loop divides the loss by, for accumulation.
        edited: Whether a hook has changed `backward_loss` itself.
    """

    loss: Tensor
    backward_loss: Any = None
    outputs: Any = None
    targets: Any = None
    inputs: Any = None
    _divisor: Any = field(default=1, repr=False)
    _edited: bool = field(default=False, repr=False)


@frozen(eq=False, slots=False, kw_only=True)
class BackwardCompleted(TrainingEvent):
    """The batch's gradients have been added.

    Args:
        gradients_are_scaled: Whether they are still multiplied by a loss scale.
        optimizer_step_due: Whether this batch fills the accumulation window.
    """

    gradients_are_scaled: bool = False
    optimizer_step_due: bool = True


@frozen(eq=False, slots=False, kw_only=True)
class GradientsUnscaled(TrainingEvent):
    """The update's true gradients are there.

    Args:
        reduced_summary: Holds `grad_norm`, a tensor on the device that is the same on all ranks.
    """

    reduced_summary: Mapping[str, Any] = EMPTY


@frozen(eq=False, slots=False, kw_only=True)
class GradientsClipped(TrainingEvent):
    """Clipping is over.

    Args:
        max_norm: The norm that the gradients were clipped to, or None if they were not.
        total_norm: Their norm before that.
    """

    max_norm: float | None = None
    total_norm: Any = None


@frozen(eq=False, slots=False, kw_only=True)
class OptimizerStepStarting(TrainingEvent):
    """The last chance to skip the update.

    Args:
        skip_optimizer_step: Whether it is being skipped already.
        reason: Why, if it is.
    """

    skip_optimizer_step: bool = False
    reason: str | None = None


@frozen(eq=False, slots=False)
class OptimizerStepCompleted(TrainingEvent):
    """The weights have really changed, and a per-step schedule has moved."""


@frozen(eq=False, slots=False, kw_only=True)
class BatchCompleted(TrainingEvent):
    """The batch is done.

    Args:
        loss: Its loss, detached and still on the device.
        weight: What the batch counts for, if the loop knows: its size, or the `weight` that came with the loss.
    """

    loss: Tensor | None = None
    weight: Any = None


@frozen(eq=False, slots=False, kw_only=True)
class ValidationCompleted(TrainingEvent):
    """A validation is over.

    Args:
        total_loss: The validation loss, or the sum of the named sets' losses.
        target_losses: The loss of each named set.
        evaluation_kind: "validation", unless your own loop emits another.
    """

    total_loss: float | None = None
    target_losses: Mapping[str, float] = EMPTY
    evaluation_kind: str = "validation"


@frozen(eq=False, slots=False, kw_only=True)
class MetricsReported(TrainingEvent):
    """A row joins the history.

    Args:
        row: The values that are new.
        mid_epoch: Whether more of the epoch is to come.
    """

    row: Mapping[str, float] = EMPTY
    mid_epoch: bool = False


@frozen(eq=False, slots=False, kw_only=True)
class EpochCompleted(TrainingEvent):
    """An epoch is over. It is the trigger of a hook that names none.

    Args:
        cut_short: Whether `max_steps` has ended it. With a higher limit, `fit` goes on and completes it again.
    """

    cut_short: bool = False


@frozen(eq=False, slots=False, kw_only=True)
class CheckpointSaving(TrainingEvent):
    """A checkpoint is about to be written.

    Args:
        path: Where it will be. In a store it is the URL, as text that also has `name` and `exists`.
    """

    path: Path


@frozen(eq=False, slots=False, kw_only=True)
class CheckpointSaved(TrainingEvent):
    """A checkpoint is safe on its disk, or in its store.

    Args:
        path: Where it is.
    """

    path: Path


@frozen(eq=False, slots=False, kw_only=True)
class RunCompleted(TrainingEvent):
    """The run is over, however it ended. Hooks clean up here.

    Args:
        completion_reason: "normal_completion", "stopped" by a hook, "interrupted" or "failed".
        left_early: Whether it is interrupted because your own loop was left, as with `break`. `restore_best` acts then.
    """

    completion_reason: CompletionReason = "normal_completion"
    left_early: bool = False


@frozen(eq=False, slots=False)
class SetUpEvent(TrainingEvent):
    """An event that is no moment of training. Only hooks that name it get it, and it takes no directive."""


@frozen(eq=False, slots=False)
class MetricsKnown(SetUpEvent):
    """All metrics are known by name. A hook that watches one checks here that it is among them."""


@frozen(eq=False, slots=False)
class WeightsValidated(SetUpEvent):
    """A validation is over, and its `around` hooks, which may have changed the weights, are about to close.

    Without such hooks it is not sent: the weights at the next row are then those that were validated.
    """


@frozen(eq=False, slots=False)
class WeightsNeeded(TrainingEvent):
    """The weights are about to be validated or saved, or the run is about to end with them.

    Only hooks that name it get it. A rollback that answers it is carried out at once.
    """


@frozen(eq=False, slots=False, kw_only=True)
class RunResumed(SetUpEvent):
    """The model and the hooks have been given their saved state.

    A hook that `rolls_back` also gets it after a rollback.

    Args:
        schedule_changes: Pairs of an epoch and a function from schedule to schedule. A schedule that is code
            cannot be saved, so a hook that had made one adds its changes here, in a changed copy of the event.
    """

    schedule_changes: tuple[tuple[int, Callable[[Any], Any]], ...] = ()


@frozen(eq=False, slots=False, kw_only=True)
class ScopeOpening(TrainingEvent):
    """What an `around` hook and its gates are given."""

    scope: Scope


PASS_EVENTS = (BatchPrepared, ForwardCompleted, LossComputed, BackwardCompleted)
OPTIMIZER_EVENTS = (GradientsUnscaled, GradientsClipped, OptimizerStepStarting, OptimizerStepCompleted)
STEP_EVENTS = (*PASS_EVENTS, *OPTIMIZER_EVENTS, BatchCompleted)
CLOSING_EVENTS = (ValidationCompleted, MetricsReported, EpochCompleted)
CHECKPOINT_EVENTS = (CheckpointSaving, CheckpointSaved)
SET_UP_EVENTS = (MetricsKnown, WeightsValidated, RunResumed)
BY_NAME_ONLY = (*SET_UP_EVENTS, WeightsNeeded)  # so not to a hook on all events
EVENTS: tuple[type[TrainingEvent], ...] = (
    ModelReady,
    EpochStarted,
    *STEP_EVENTS,
    *CLOSING_EVENTS,
    *CHECKPOINT_EVENTS,
    RunCompleted,
)

_with_common_arguments = also_takes("access: The objects of the run.\nidentity: Where the run is.")
for _kind in (TrainingEvent, *EVENTS, *BY_NAME_ONLY):
    _with_common_arguments(_kind)


def up_to(last: type[TrainingEvent]) -> tuple[type[TrainingEvent], ...]:
    """The events from the start of a run to this one."""
    return EVENTS[: EVENTS.index(last) + 1]


def brought_up_to_date(changed: Any, previous: Any) -> TrainingEvent:
    """A hook's changed copy of an event, in which whatever depends on the change follows it."""
    if isinstance(changed, LossComputed):
        return _with_backward_loss(changed, previous)
    event: TrainingEvent = changed
    if isinstance(event, MetricsReported) and isinstance(event.metrics, Metrics):
        metrics = event.metrics.updated(event.row, event.metrics.rows)
        return evolve(event, access=evolve(event.access, metrics=metrics))
    return event


def _with_backward_loss(changed: LossComputed, previous: LossComputed) -> LossComputed:
    if changed.backward_loss is not previous.backward_loss:
        return evolve(changed, edited=True)
    if changed.loss is previous.loss:
        return changed
    weighted = changed.loss / changed._divisor
    if changed._edited:
        weighted = weighted + (previous.backward_loss - previous.loss / changed._divisor)
    return evolve(changed, backward_loss=weighted)
