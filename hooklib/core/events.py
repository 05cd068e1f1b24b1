"""Events: what a hook is told. They are built on the hot path, so they carry no validators."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from attrs import evolve, field, frozen

from hooklib.core.metrics import Metrics

if TYPE_CHECKING:
    from pathlib import Path

    from torch import Tensor

CompletionReason = Literal["normal_completion", "stopped", "interrupted", "failed"]
AVERAGED_WEIGHTS = "averaged_weights"  # in `extra`: by name, the tensors that stand in at validation
_EMPTY: Mapping[str, Any] = MappingProxyType({})


@frozen(eq=False, slots=False)
class TrainingAccess:
    """The objects of the run. Those that the loop did not give are None."""

    model: Any = field(default=None, repr=False)
    parameter_catalog: Mapping[str, Any] = field(default=_EMPTY, repr=False)
    optimizer: Any = field(default=None, repr=False)
    scheduler: Any = field(default=None, repr=False)
    scaler: Any = field(default=None, repr=False)
    device: Any = None
    max_epochs: int | None = None
    max_steps: int | None = None
    extra: dict[str, Any] = field(factory=dict, repr=False)
    metrics: Mapping[str, float] = _EMPTY
    history: Any = field(default=None, repr=False)
    loss_fn: Any = field(default=None, repr=False)
    batches_per_epoch: int | None = None
    training_passes: Callable[[], Iterable[Callable[[], Any]]] | None = field(default=None, repr=False)
    host: str = ""
    real_rates: Callable[[], list[float]] | None = field(default=None, repr=False)
    clock: Callable[[], float] = field(default=time.monotonic, repr=False)


@frozen(slots=False)
class StepIdentity:
    """Where the run is. Epochs and batches count from 1; `optimizer_step` counts applied updates."""

    epoch: int = 0
    batch: int = 0
    global_batch_step: int = 0
    optimizer_step: int = 0
    accumulation_index: int = 0
    accumulation_steps: int = 1
    rank: int = 0
    world_size: int = 1
    attempted_updates: int = 0


@frozen(eq=False, slots=False)
class TrainingEvent:
    """The base of all events. Subclass it, with `attrs.frozen`, for an event of your own.

    >>> event = EpochCompleted(TrainingAccess(metrics={"val_loss": 0.5}), StepIdentity(epoch=3))
    >>> event.epoch, event.metrics["val_loss"]
    (3, 0.5)
    """

    access: TrainingAccess = field(repr=False)
    identity: StepIdentity | None = None

    _counter: ClassVar[str | None] = None  # the field of the identity that `call_every` counts by default
    _asks: ClassVar[str | None] = None  # set on the run's own questions to its hooks

    @property
    def epoch(self) -> int:
        return self.identity.epoch if self.identity else 0

    @property
    def step(self) -> int:
        """The number of updates really applied so far."""
        return self.identity.optimizer_step if self.identity else 0

    @property
    def model(self) -> Any:
        return self.access.model

    @property
    def optimizer(self) -> Any:
        return self.access.optimizer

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
        return self.access.real_rates()[0]

    def _following(self, previous: Self) -> Self:
        """This changed copy of `previous`, with whatever depends on the change brought up to date."""
        return self


@frozen(eq=False, slots=False)
class ModelReady(TrainingEvent):
    """The run starts, or goes on after a pause. Hooks set themselves up here."""


@frozen(eq=False, slots=False)
class EpochStarted(TrainingEvent):
    """An epoch begins."""

    _counter = "epoch"


@frozen(eq=False, slots=False, kw_only=True)
class BatchPrepared(TrainingEvent):
    """A batch is on the device."""

    inputs: Any = None
    targets: Any = None
    metadata: Mapping[str, Any] = _EMPTY
    _counter = "global_batch_step"


@frozen(eq=False, slots=False, kw_only=True)
class ForwardCompleted(TrainingEvent):
    """The model has run. `captures` holds the activations that hooks asked for with `capture`."""

    outputs: Any = None
    captures: Mapping[str, Any] = _EMPTY
    _counter = "global_batch_step"


@frozen(eq=False, slots=False, kw_only=True)
class LossComputed(TrainingEvent):
    """The loss is known. `backward_loss` is the loss weighted for accumulation, and follows a new `loss`."""

    loss: Tensor
    backward_loss: Any = None
    outputs: Any = None
    targets: Any = None
    inputs: Any = None
    _divisor: Any = field(default=1, repr=False)
    _edited: bool = field(default=False, repr=False)
    _counter = "global_batch_step"

    def _following(self, previous: Self) -> Self:
        if self.backward_loss is not previous.backward_loss:
            return evolve(self, edited=True)
        if self.loss is previous.loss:
            return self
        weighted = self.loss / self._divisor
        if self._edited:
            weighted = weighted + (previous.backward_loss - previous.loss / self._divisor)
        return evolve(self, backward_loss=weighted)


@frozen(eq=False, slots=False, kw_only=True)
class BackwardCompleted(TrainingEvent):
    """The batch's gradients have been added."""

    gradients_are_scaled: bool = False
    optimizer_step_due: bool = True
    _counter = "global_batch_step"


@frozen(eq=False, slots=False, kw_only=True)
class GradientsUnscaled(TrainingEvent):
    """The update's true gradients are there. `reduced_summary["grad_norm"]` is a tensor on the device."""

    reduced_summary: Mapping[str, Any] = _EMPTY
    _counter = "attempted_updates"


@frozen(eq=False, slots=False, kw_only=True)
class GradientsClipped(TrainingEvent):
    """Clipping is over. `total_norm` is the norm before it, and `max_norm` is None if there was none."""

    max_norm: float | None = None
    total_norm: Any = None
    _counter = "attempted_updates"


@frozen(eq=False, slots=False, kw_only=True)
class OptimizerStepStarting(TrainingEvent):
    """The last chance to skip the update. The payload says whether it is being skipped already."""

    skip_optimizer_step: bool = False
    reason: str | None = None
    _counter = "attempted_updates"


@frozen(eq=False, slots=False)
class OptimizerStepCompleted(TrainingEvent):
    """The weights have really changed, and a per-step schedule has moved."""

    _counter = "optimizer_step"


@frozen(eq=False, slots=False, kw_only=True)
class BatchCompleted(TrainingEvent):
    """The batch is done. `loss` is detached and still on the device."""

    loss: Any = None
    _counter = "global_batch_step"


@frozen(eq=False, slots=False, kw_only=True)
class ValidationCompleted(TrainingEvent):
    """A validation is over. `target_losses` has each named set's loss, and `total_loss` their sum."""

    total_loss: float | None = None
    target_losses: Mapping[str, float] = _EMPTY
    evaluation_kind: str = "validation"
    _counter = "epoch"


@frozen(eq=False, slots=False, kw_only=True)
class MetricsReported(TrainingEvent):
    """A row joins the history. `row` holds the values that are new."""

    row: Mapping[str, float] = _EMPTY
    mid_epoch: bool = False
    _counter = "epoch"

    def _following(self, previous: Self) -> Self:
        metrics = self.access.metrics
        if not isinstance(metrics, Metrics):
            return self
        return evolve(self, access=evolve(self.access, metrics=metrics.updated(self.row, metrics.rows)))


@frozen(eq=False, slots=False)
class EpochCompleted(TrainingEvent):
    """An epoch is over. It is the trigger of a hook that names none."""

    _counter = "epoch"


@frozen(eq=False, slots=False, kw_only=True)
class CheckpointSaving(TrainingEvent):
    """A checkpoint is about to be written to `path`."""

    path: Path


@frozen(eq=False, slots=False, kw_only=True)
class CheckpointSaved(TrainingEvent):
    """The checkpoint at `path` is on disk."""

    path: Path


@frozen(eq=False, slots=False, kw_only=True)
class RunCompleted(TrainingEvent):
    """The run is over, however it ended. Hooks clean up here."""

    completion_reason: CompletionReason = "normal_completion"


PASS_EVENTS = (BatchPrepared, ForwardCompleted, LossComputed, BackwardCompleted)
OPTIMIZER_EVENTS = (GradientsUnscaled, GradientsClipped, OptimizerStepStarting, OptimizerStepCompleted)
STEP_EVENTS = (*PASS_EVENTS, *OPTIMIZER_EVENTS, BatchCompleted)
CLOSING_EVENTS = (ValidationCompleted, MetricsReported, EpochCompleted)
CHECKPOINT_EVENTS = (CheckpointSaving, CheckpointSaved)
EVENTS: tuple[type[TrainingEvent], ...] = (
    ModelReady,
    EpochStarted,
    *STEP_EVENTS,
    *CLOSING_EVENTS,
    *CHECKPOINT_EVENTS,
    RunCompleted,
)
