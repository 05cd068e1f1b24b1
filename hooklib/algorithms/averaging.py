"""Averages of the weights: `EMA` and `SWA`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

from hooklib import tensors
from hooklib.algorithms.weight_average import WeightAverage, clones
from hooklib.core import checks
from hooklib.core.errors import warn
from hooklib.core.events import (
    CheckpointSaving,
    EpochCompleted,
    ModelReady,
    OptimizerStepCompleted,
    TrainingEvent,
)
from hooklib.core.transformers.routing import on


class EMA(WeightAverage):
    """An exponential moving average of the weights, which validation then uses.

    Args:
        decay: The share of the average that each update keeps. For a warm-up, a function that gives it after `n`
            updates of the average.
        start_step: The average starts as a copy at the first update from this one on, as torch's `AveragedModel` does.
        buffers: Whether floating-point buffers, such as batch norm's statistics, are averaged too.

    >>> ema = EMA(decay=0.9)
    >>> _ = hl.Trainer(model, optimizer, loss_fn, hooks=[ema], progress=False).fit(train, max_epochs=1)
    >>> ema.averaged_model()
    Linear(in_features=4, out_features=3, bias=True)
    """

    trigger = (OptimizerStepCompleted,)

    def __init__(
        self, decay: float | Callable[[int], float] = 0.999, *, start_step: int = 0, buffers: bool = True
    ) -> None:
        super().__init__()
        self.decay = decay if callable(decay) else checks.number("EMA's decay", decay, "[0, 1)")
        self.start_step = checks.whole_number("EMA's start_step", start_step)
        self.buffers = buffers
        self.parameters = {"decay": decay, "start_step": start_step, "buffers": buffers}

    def __call__(self, event: TrainingEvent, /) -> None:
        if event.step >= self.start_step:
            self._add(1 - self._decay_now(), event)

    def _decay_now(self) -> float:
        if not callable(self.decay):
            return self.decay
        return checks.number(f"EMA's decay({self.count})", self.decay(self.count), "[0, 1]") if self.count else 0.0


class SWA(WeightAverage):
    """The plain mean of the parameters at the end of each epoch, which validation then uses.

    Whenever the mean is used, batch-norm statistics are computed for it, in a pass over the training data. A batch
    norm that is held in eval mode keeps its own.

    Args:
        start_epoch: The first epoch that goes into the mean.
        loader: Outside `Trainer`, the data for that pass, with the inputs first in each batch.

    >>> swa = SWA(start_epoch=2)
    >>> _ = hl.Trainer(model, optimizer, loss_fn, hooks=[swa], progress=False).fit(train, max_epochs=4)
    >>> swa.count
    3
    """

    trigger = (EpochCompleted,)
    counts_epochs = True
    _is_rare = True
    _added_at: tuple[int, int] | None = None  # the epoch and step whose weights are the last in the mean
    _before: dict[str, Tensor] | None = None  # the mean without them, if their epoch may yet go on
    _norms: tuple[tuple[str, nn.Module], ...] = ()
    _resting: tuple[str, ...] | None = None  # those of them that were in eval mode at the last update

    def __init__(self, start_epoch: int, *, loader: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.start_epoch = checks.whole_number("SWA's start_epoch", start_epoch)
        self.loader = loader
        self.parameters = {"start_epoch": start_epoch}

    def __call__(self, event: TrainingEvent, /) -> None:
        if event.epoch < self.start_epoch:
            return
        self._take_back_if_the_epoch_went_on(event)
        is_provisional = getattr(event, "cut_short", False)
        self._before = clones(self._average) if is_provisional else None
        self._add(1 / (self.count + 1), event)
        self._added_at = (event.epoch, event.step)

    def state_dict(self) -> dict[str, Any]:
        last = {"added_at": self._added_at, "before": self._before} if self._added_at else {}
        return super().state_dict() | last | ({"resting": self._resting} if self._resting else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._added_at = state.get("added_at")
        self._before = state.get("before")
        self._resting = tuple(state.get("resting", ()))

    def reset(self) -> None:
        super().reset()
        self._added_at = None
        self._before = None
        self._resting = None

    def _take_back_if_the_epoch_went_on(self, event: TrainingEvent) -> None:
        """Each epoch counts once, however often a limit has cut it short."""
        if self._before is not None and self._added_at and self._added_at[0] == event.epoch:
            self._frozen = frozenset(self._live) | self._frozen  # any that the earlier mean lacks was frozen then
            self._average = clones(self._before)
            self.count -= 1
            self._added_at = None
            self._before = None
            self._layout = None
            self._follow_the_model()

    def _add_new(self, names: list[str]) -> None:
        warn(f"{', '.join(names[:3])} changed in mid-run, so {self!r} takes the present value for its earlier epochs.")

    @on(ModelReady)
    def _check_data(self, event: ModelReady) -> None:
        modules = tensors.named_modules(self._model).items()
        self._norms = tuple((name, one) for name, one in modules if isinstance(one, nn.modules.batchnorm._BatchNorm))
        if self._resting is None and self._model.training:
            self._note_the_modes(event)
        if self._norm_buffers() and self.loader is None and event.access.training_passes is None:
            raise ValueError("SWA needs data that it can go over again, for batch norm. Pass SWA(..., loader=...).")

    @on(OptimizerStepCompleted, optional=True)
    def _note_the_modes(self, event: TrainingEvent) -> None:
        self._resting = tuple(name for name, norm in self._norms if not norm.training)

    @on(CheckpointSaving, optional=True)
    def _publish_for_saving(self, event: CheckpointSaving) -> None:
        self._follow_the_model()
        if self._added_at != (event.epoch, event.step):
            self._take_back_if_the_epoch_went_on(event)
        with self._swapped_in(self._average):
            pass

    def _to_validate(self, event: TrainingEvent) -> dict[str, Tensor]:
        """Validation comes before the epoch's end, so the mean is taken as it will then be."""
        if event.epoch < self.start_epoch or (self.count and self._added_at == (event.epoch, event.step)):
            return self._average
        self._take_back_if_the_epoch_went_on(event)
        return self._mixed(clones(self._average), 1 / (self.count + 1))

    @contextmanager
    def _swapped_in(self, average: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """The pass for batch norm may move other buffers too, such as spectral norm's."""
        statistics = self._norm_buffers() if average else {}
        named = tensors.named_buffers(self._model) if statistics else {}
        buffers = {name: buffer for name, buffer in named.items() if buffer.layout == torch.strided}
        before = clones(buffers)
        with super()._swapped_in(average | buffers) as hidden:
            if statistics:
                self._compute_the_statistics()
            moved = {name: now for name, now in buffers.items() if name in statistics or not now.equal(before[name])}
            if average:
                self._publish(average | clones(moved))
            yield hidden

    def _compute_the_statistics(self) -> None:
        model = self._model
        training = self._training_norms().values()
        with tensors.preserved_randomness(self._access.device, model=model), tensors.preserved_modes(model):
            if not model.training:
                model.train()
            for name, norm in tensors.named_modules(model).items():
                if name in (self._resting or ()):
                    norm.eval()
            swa_utils.update_bn(self._passes(), _Runner(training))

    def _passes(self) -> Iterator[Callable[[], Any]]:
        if self.loader is None:
            yield from self._access.training_passes()
            return
        move = tensors.mover(self._access.device)
        with tensors.side_pass(self.loader):
            for batch in self.loader:
                inputs = batch[0] if isinstance(batch, list | tuple) else batch
                yield functools.partial(tensors.bare_model(self._model), move(inputs))

    def _training_norms(self) -> dict[str, nn.Module]:
        modules = tensors.named_modules(self._model).items()
        norms = {name: module for name, module in modules if isinstance(module, nn.modules.batchnorm._BatchNorm)}
        return {name: norm for name, norm in norms.items() if name not in (self._resting or ())}

    def _norm_buffers(self) -> dict[str, Tensor]:
        return {name: b for prefix, norm in self._training_norms().items() for name, b in norm.named_buffers(prefix)}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_norms": ()}


class _Runner(nn.Module):
    """Lets `update_bn`, which knows one form of batch, run passes over batches of any form for these `norms`."""

    def __init__(self, norms: Iterable[nn.Module]) -> None:
        super().__init__()
        self.norms = nn.ModuleList(norms)

    def forward(self, run_pass: Callable[[], Any]) -> None:
        run_pass()
