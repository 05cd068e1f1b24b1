"""Stopping on a plateau, and keeping the best weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from attrs import define, field

from hooklib.core.directives import TrainingDirective, stop
from hooklib.core.errors import CheckpointError, warn
from hooklib.core.events import ModelReady, RunCompleted, TrainingEvent
from hooklib.core.text.reprs import also_takes
from hooklib.core.transformers.routing import on, priority
from hooklib.monitors.conditions import PATIENCE, START_FROM_EPOCH
from hooklib.monitors.filters import Filter, get_last
from hooklib.monitors.monitor import JUDGING_ARGUMENTS
from hooklib.monitors.patience import Patience
from hooklib.monitors.scoring import WEIGHTS_ARGUMENT, Weights, checked, scored_by
from hooklib.monitors.vocabulary import BestIs
from hooklib.monitors.watcher import Watcher, takes_effect

if TYPE_CHECKING:
    from hooklib import tensors

_ORDERLY = ("normal_completion", "stopped")


class _Keeper(Watcher):
    """Copies the weights at each best value, and puts them back at the end."""

    restore_best: bool
    weights: Weights | None
    _of_the_run: Any = None  # its `RunWeights`
    _best: tensors.WeightsCopy | None = None

    @property
    def changes_weights(self) -> bool:  # type: ignore[override]
        return self.restore_best

    def restore(self) -> None:
        """Put the best weights and buffers back into the model."""
        if self._best is None:
            cause = "it has seen no finite value in a run" if self.restore_best else "pass restore_best=True"
            raise ValueError(f"{self.base_hook_name} has no weights to restore: {cause}.")
        if self._of_the_run is None:
            raise ValueError(f"{self.base_hook_name} has weights but no model for them. Resume its run first.")
        from hooklib import tensors

        for optimizer in filter(tensors.is_schedule_free, self._of_the_run.optimizers):
            optimizer.eval()  # later, that would move the restored weights
        self._of_the_run.restore(self._best, self.base_hook_name)

    def _on_plateau(self, event: TrainingEvent) -> bool:
        keeps = self.restore_best and event.model is not None
        scored = scored_by(self, event) if keeps else None
        before = self.monitor.metric_name, len(self.monitor.history)
        reached = self._plateau(event)
        if keeps and self.monitor.is_best and (self.monitor.metric_name, len(self.monitor.history)) != before:
            self._of_the_run = _weights_of(event)
            self._best = self._copy(event, is_average=scored == "average")
        return reached

    def _copy(self, event: TrainingEvent, is_average: bool) -> tensors.WeightsCopy:
        from hooklib import tensors

        access = event.access
        copied: tensors.WeightsCopy | None = access.scored.validated_copy() if access.scored and is_average else None
        hidden = access.scored.hidden if access.scored else None
        with tensors.evaluation_weights(event.optimizers):
            return copied or self._of_the_run.take(access.averaged_weights if is_average else hidden)

    @on(ModelReady)
    def _set_up(self, event: ModelReady) -> None:
        self._of_the_run = event.access.weights
        if self.restore_best and not hasattr(event.model, "state_dict") and not event.access.is_replay:
            raise ValueError(f"{self!r} needs a torch model, to copy its weights: attach(..., model=model).")

    @priority(-1)
    @on(RunCompleted)
    def _clean_up(self, event: RunCompleted) -> None:
        name = self.base_hook_name
        if not self.restore_best or self._of_the_run is None:
            return
        if event.completion_reason not in _ORDERLY and not event.left_early:
            return
        if self._best is not None:
            self._restore_if_they_fit(self._best.model)
        elif event.epoch and not event.left_early:
            warn(f"{name} saw no finite {self.monitor.metric_name}: the last weights stay.")

    def _restore_if_they_fit(self, weights: Mapping[str, Any]) -> None:
        from hooklib import tensors

        try:
            self.restore()
        except CheckpointError:
            raise
        except ValueError as error:
            raise ValueError(
                f"{self.base_hook_name} cannot restore epoch {self.monitor.best_epoch}, so the model has its last "
                f"weights. {error} Change the model's structure after the run, or reset the hook when you do."
            ) from error
        present = {name.replace("_orig_mod.", "") for name in tensors.bare_model(self._of_the_run.model).state_dict()}
        if gone := [name for name in weights if name not in present]:
            warn(f"{self.base_hook_name} has restored the best weights, but for {', '.join(gone[:3])}, now gone.")

    def state_dict(self) -> dict[str, Any]:
        if self._best is None:
            return super().state_dict() | {"weights": None}
        if self._of_the_run:
            self._of_the_run.complete(self._best)
        return super().state_dict() | {"weights": self._best.model} | self._best.others()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._best = _stored(state["weights"], state)

    def reset(self) -> None:
        super().reset()
        self._best = None

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name not in ("_of_the_run", "_best")}
        best = self._best
        return kept | ({"_weights": best.model, "_outside": best.outside, "_modules": best.modules} if best else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"weights": None} | state)
        others = {key: vars(self).pop(f"_{key}", {}) for key in ("outside", "modules")}
        self._best = _stored(vars(self).pop("_weights", None), others)


def _stored(model: dict[str, Any] | None, others: Mapping[str, Any]) -> tensors.WeightsCopy | None:
    if model is None:
        return None
    from hooklib import tensors

    return tensors.WeightsCopy.of(others, model)


def _weights_of(event: TrainingEvent) -> Any:
    """An event that was made by hand has only a model."""
    from hooklib import tensors

    return event.access.weights or tensors.RunWeights(event.model, event.optimizers)


@also_takes(WEIGHTS_ARGUMENT)
@also_takes(JUDGING_ARGUMENTS)
@also_takes(PATIENCE + START_FROM_EPOCH)
@define(eq=False, repr=False, slots=False)
class EarlyStopping(_Keeper):
    """Stops the run on the `patience`-th bad check in a row. See `MetricMonitor` for what a bad check is.

    Args:
        restore_best: Whether the run ends with the weights that earned the best value.

    >>> hl.replay([EarlyStopping("val_loss", patience=2)], {"val_loss": [3, 1, 2, 2, 0]}).stop_reason
    'val_loss has not improved on 1 (epoch 2) for 2 checks'
    """

    patience: Patience = field(default=10, on_setattr=takes_effect)
    best_is: BestIs | None = field(default=None, on_setattr=takes_effect)
    filter_fn: Filter = field(default=get_last, on_setattr=takes_effect)
    start_from_epoch: int = field(default=1, on_setattr=takes_effect)
    restore_best: bool = field(default=False, kw_only=True)
    weights: Weights | None = field(default=None, kw_only=True, converter=checked)

    decides = ("stop_after_step",)

    def __call__(self, event: TrainingEvent, /) -> TrainingDirective | None:
        return stop(self._plateau.explain()) if self._on_plateau(event) else None


@also_takes(WEIGHTS_ARGUMENT)
@also_takes(JUDGING_ARGUMENTS)
@define(eq=False, repr=False, slots=False)
class KeepBest(_Keeper):
    """Ends the run with the weights that earned the best value, and never stops it.

    >>> KeepBest("val_accuracy").monitor.best_is
    'higher'
    """

    best_is: BestIs | None = field(default=None, on_setattr=takes_effect)
    filter_fn: Filter = field(default=get_last, on_setattr=takes_effect)
    weights: Weights | None = field(default=None, kw_only=True, converter=checked)

    restore_best = True
    decides = ()

    def __call__(self, event: TrainingEvent, /) -> None:
        self._on_plateau(event)


EarlyStoppingCallback = EarlyStopping
