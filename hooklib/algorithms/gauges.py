"""Measures of the run itself: `GradNorm`, `Throughput` and `PeakMemory`."""

from __future__ import annotations

import sys
from typing import Any

import torch

from hooklib import tensors
from hooklib.core.events import BatchCompleted, GradientsUnscaled, ModelReady, OptimizerStepCompleted, TrainingEvent
from hooklib.core.hooks.hook import Hook
from hooklib.core.transformers.measuring import measure
from hooklib.core.transformers.routing import on, priority

_MEGABYTE = 2**20


class GradNorm(Hook):
    """Adds `grad_norm`: the mean over the row's updates of the gradients' norm before clipping.

    It reads nothing from the device in a step. Where the host reports that norm itself, it adds nothing.

    >>> hl.Trainer(model, optimizer, loss_fn, hooks=[GradNorm()], progress=False).fit(train, max_epochs=1).columns
    ['epoch', 'step', 'train_loss', 'grad_norm', 'lr']
    """

    def __init__(self) -> None:
        super().__init__(measure(grad_norm=self._take) | on(OptimizerStepCompleted), "GradNorm")
        self._norms: dict[int, Any] = {}  # by optimizer, that of the update in hand, which may yet be skipped

    @on(ModelReady)
    def _check_host(self, event: ModelReady) -> None:
        access = event.access
        if access.clips_first and "grad_norm" not in access.host_reports:
            raise ValueError(
                f"GradNorm needs the gradients before clipping, and {access.host} clips first. Turn that off, "
                "and clip with TrainingDirective(gradient_clip_norm=...) | on(GradientsUnscaled)."
            )

    @priority(float("-inf"))
    @on(GradientsUnscaled, optional=True)
    def _keep_norm(self, event: GradientsUnscaled) -> None:
        if "grad_norm" not in event.access.host_reports:
            self._norms[id(event.optimizer)] = event.reduced_summary["grad_norm"]

    def _take(self, event: TrainingEvent) -> Any:
        return self._norms.pop(id(event.optimizer), None)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_norms": {}}


class Throughput(Hook):
    """Adds `seconds` of training so far, and the `steps_per_second` and `samples_per_second` since the last row.

    Samples are what the batches weigh, over all ranks: tokens, if `weight` counts them. They are there only where
    the loop knows that. Validation and saves are left out of the rates.

    >>> hl.Trainer(model, optimizer, loss_fn, hooks=[Throughput()], progress=False).fit(train, max_epochs=1).columns
    ['epoch', 'step', 'train_loss', 'seconds', 'steps_per_second', 'samples_per_second', 'lr']
    """

    _step = 0  # at the last row, as is the time:
    _began = 0.0
    _last_update: float | None = None
    _samples: Any = None
    _samples_per_second: float | None = None

    def __init__(self) -> None:
        values = measure(seconds=self._seconds, steps_per_second=self._steps, samples_per_second=self._samples_rate)
        super().__init__(values, "Throughput")

    @on(ModelReady)
    def _start(self, event: TrainingEvent) -> None:
        self._step = event.step
        self._began = event.access.step_clock()
        self._last_update = None
        self._samples = None

    @on(OptimizerStepCompleted, optional=True)
    def _time_update(self, event: OptimizerStepCompleted) -> None:
        self._last_update = event.access.step_clock()

    @on(BatchCompleted, optional=True)
    def _count_samples(self, event: BatchCompleted) -> None:
        if event.weight is not None:
            self._samples = event.weight + (0 if self._samples is None else self._samples)

    def _seconds(self, event: TrainingEvent) -> float | None:
        if event.access.is_replay:
            return None
        tensors.wait_for(event.access.device)
        return event.access.clock()

    def _steps(self, event: TrainingEvent) -> float | None:
        access = event.access
        self._samples_per_second = None
        steps = event.step - self._step
        # On the CPU an update is over when its event comes. What follows may be a validation that nobody announced.
        is_in_time = self._last_update is not None and getattr(access.device, "type", "cpu") == "cpu"
        seconds = (self._last_update if self._last_update and is_in_time else access.step_clock()) - self._began
        samples = access.gather(None if self._samples is None else float(self._samples))
        self._start(event)
        if access.is_replay or steps <= 0 or seconds <= 0:
            return None
        if None not in samples:
            self._samples_per_second = sum(samples) / seconds
        return steps / seconds

    def _samples_rate(self) -> float | None:
        return self._samples_per_second


class PeakMemory(Hook):
    """Adds `peak_memory_mb`: the device's since the last row, or on the CPU the process's. Of the ranks, the largest.

    >>> hl.Trainer(model, optimizer, loss_fn, hooks=[PeakMemory()], progress=False).fit(train, max_epochs=1).columns
    ['epoch', 'step', 'train_loss', 'peak_memory_mb', 'lr']
    """

    def __init__(self) -> None:
        super().__init__(measure(peak_memory_mb=self._largest), "PeakMemory")

    @on(ModelReady)
    def _start(self, event: ModelReady) -> None:
        _take_peak(event.access.device)

    def _largest(self, event: TrainingEvent) -> float | None:
        if event.access.is_replay:
            return None
        peaks: list[int] = event.access.gather(_take_peak(event.access.device))
        return max(peaks) / _MEGABYTE


def _take_peak(device: torch.device | None) -> int:
    """In bytes."""
    backend: Any = getattr(torch, device.type, None) if device else None
    if hasattr(backend, "max_memory_allocated"):
        peak = int(backend.max_memory_allocated(device))
        backend.reset_peak_memory_stats(device)
        return peak
    if hasattr(backend, "driver_allocated_memory"):  # MPS keeps no peak, but holds on to what it has needed
        return int(backend.driver_allocated_memory())
    if sys.platform == "win32":
        raise ValueError("On Windows, PeakMemory works only on a GPU. Leave it out.")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
