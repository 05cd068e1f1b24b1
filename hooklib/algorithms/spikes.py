"""Telling a spike of the loss from its ordinary noise."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from hooklib.core import checks
from hooklib.core.events import BatchCompleted, TrainingEvent
from hooklib.core.text.reprs import given, show_call
from hooklib.core.transformers.conditions import Condition

_FIRST = 10  # losses, whose median is where the run began
_ENOUGH = 30  # accepted losses, for a level to be judged by
_SHARE_OF_THE_FALL = 0.02  # which is allowed on top of the noise, so that a loss near 0 may still wobble


def spike(threshold: float = 4.0, *, window: int = 120, every: int = 10) -> Condition:
    """Holds at a `BatchCompleted` when the latest losses are not finite, or their mean is far above the usual.

    Far is `m + threshold * (sd + 0.02 * max(first - m, 0))`. `m` and `sd` are those of the losses that it has
    accepted, and `first` is the median of the run's first ten. Until it has accepted 30, only finiteness counts.

    Args:
        threshold: How far above is far.
        window: How many accepted losses are the usual.
        every: After how many updates it reads the losses from the device.

    >>> hl.rollback() | hl.when(spike(every=5))
    rollback() | when(spike(every=5))
    """
    shown = given(window=None if window == 120 else window, every=None if every == 10 else every)
    return Spike(
        Losses(threshold, window, every), show_call("spike", *([] if threshold == 4 else [threshold]), **shown)
    )


class Losses:
    """The losses that wait on the device, and the level of those that were accepted."""

    waiting: list[Any]
    _accepted: list[float]
    _first: list[float]
    _count: int  # of all that were accepted
    _last_count: int  # of the losses at the last reading
    _read_at: int | None  # the count of updates then

    def __init__(self, threshold: float, window: int, every: int) -> None:
        self.threshold = checks.number("threshold", threshold, "(0, inf)")
        self.window = checks.whole_number("window", window, at_least=2)
        self.every = checks.whole_number("every", every, at_least=1)
        self.reset()

    def add(self, event: BatchCompleted) -> bool:
        """Returns whether it is time to read them."""
        if event.loss is None and self._read_at is None and updates_of(event):
            raise ValueError(
                f"{event.access.host} gave no loss with BatchCompleted, so no spike can be seen. "
                "In your own loop, go through the data with run.batches, and pass each loss through run.loss."
            )
        if event.loss is None:  # a pass that did not train
            return False
        self.waiting.append(event.loss.detach().reshape(()).clone() if isinstance(event.loss, Tensor) else event.loss)
        if self._read_at is None:
            self._read_at = max(updates_of(event) - 1, 0)
        if updates_of(event) - self._read_at >= self.every:
            return True
        batches = self.every * (event.identity.accumulation_steps if event.identity else 1)
        return len(self.waiting) > 2 * max(batches, self._last_count)  # as when a scaler hides the updates it skips

    def clear(self, event: TrainingEvent) -> None:
        self._last_count = len(self.waiting)
        self._read_at = updates_of(event)
        self.waiting = []

    def problem(self, losses: Sequence[float], is_whole: bool = True) -> str | None:
        """Fewer than the usual number are noisier, so they are judged together with the last that were accepted."""
        if not all(map(math.isfinite, losses)):
            return f"the loss is {next(loss for loss in losses if not math.isfinite(loss))}"
        if self._count < _ENOUGH or not losses:
            return None
        lacking = 0 if is_whole else self._last_count - len(losses)
        mean = statistics.fmean([*self._accepted[len(self._accepted) - max(lacking, 0) :], *losses])
        usual = statistics.fmean(self._accepted)
        noise = math.dist(self._accepted, [usual] * len(self._accepted)) / math.sqrt(len(self._accepted))
        limit = usual + self.threshold * (noise + _SHARE_OF_THE_FALL * max(statistics.median(self._first) - usual, 0))
        is_far = mean > limit and not math.isclose(mean, usual)
        return f"the loss has jumped from {usual:.4g} to {mean:.4g}" if is_far else None

    def accept(self, losses: Sequence[float]) -> None:
        self._first = [*self._first, *losses][:_FIRST]
        self._accepted = [*self._accepted, *losses][-self.window :]
        self._count += len(losses)

    def forget_the_level(self) -> None:
        self._accepted = []
        self._count = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "waiting": read(self.waiting),
            "accepted": list(self._accepted),
            "first": list(self._first),
            "counts": [self._count, self._last_count, self._read_at],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.waiting = list(state["waiting"])
        self._accepted = list(state["accepted"])
        self._first = list(state["first"])
        self._count, self._last_count, self._read_at = state["counts"]

    def reset(self) -> None:
        self.waiting = []
        self._accepted = []
        self._first = []
        self._count = 0
        self._last_count = 0
        self._read_at = None


class Spike(Condition):
    trigger = (BatchCompleted,)

    def __init__(self, losses: Losses, source: str) -> None:
        self._losses = losses
        self._words = source
        self._problem: str | None = None
        self._has_read = False

    def __call__(self, event: Any) -> bool:
        self._has_read = isinstance(event, BatchCompleted) and self._losses.add(event)
        if not self._has_read:
            return False
        losses = mean_of_ranks(event.access.gather(read(self._losses.waiting)))
        self._problem = self._losses.problem(losses)
        self._losses.clear(event)
        if self._problem is None:
            self._losses.accept(losses)
        return self._problem is not None

    def had_a_value(self, event: Any) -> bool:
        return self._has_read

    def explain(self) -> str:
        return self._problem or ""

    def state_dict(self) -> dict[str, Any]:
        return self._losses.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._losses.load_state_dict(state)

    def reset(self) -> None:
        self._losses.reset()

    def __copy__(self) -> Self:
        return type(self)(Losses(self._losses.threshold, self._losses.window, self._losses.every), self._words)

    def __repr__(self) -> str:
        return self._words


def updates_of(event: TrainingEvent) -> int:
    """With those that were skipped. In a run that sees none, each batch is one."""
    if event.identity is None:
        return 0
    return event.identity.attempted_updates if event.access.counts_steps else event.identity.global_batch_step


def read(values: Sequence[Any]) -> list[float]:
    """Numbers, and tensors of one element, in one read from the device."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors:
        return list(map(float, values))
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
    numbers = iter(torch.stack([tensor.to(device) for tensor in tensors]).tolist())
    return [next(numbers) if isinstance(value, Tensor) else float(value) for value in values]


def mean_of_ranks(losses: Sequence[Sequence[float]]) -> list[float]:
    return [sum(batch) / len(batch) for batch in zip(*losses, strict=False)]
