"""`Recover`: goes back to a healthy state when a run is damaged, and leaves the batches in between behind."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hooklib import tensors
from hooklib.algorithms.spikes import Losses, mean_of_ranks, read, updates_of
from hooklib.core import checks
from hooklib.core.directives import TrainingDirective, merge, rollback, snapshot, stop
from hooklib.core.events import BatchCompleted, ModelReady, TrainingEvent, WeightsNeeded
from hooklib.core.hooks.hook import TrainerHook
from hooklib.core.transformers.routing import on

_TAGS = ("recover-a", "recover-b")  # one is trusted, and the other on trial
_GROWTH = 100  # of a buffer's largest value between two checks
_ROLLBACKS_BEFORE_ADAPTING = 5
_WINDOW = 120

Sizes = dict[str, float]  # by name, the largest absolute value in a tensor


class Recover(TrainerHook):
    """Rolls back over a spike of the loss, or over weights, buffers or optimizer state that have blown up.

    A snapshot is trusted once the updates up to the next have been clean. The check also runs before each
    validation and save, and at the end. It does not see a slow divergence, and it leaves the rates alone.

    Args:
        threshold: As in `spike`.
        every: After how many updates it checks, which is one read from the device.
        snapshot_every: After how many updates it takes a snapshot. It holds two.
        max_rollbacks: It stops after so many with no new trusted snapshot. After 5, it takes a level that is
            finite for the new normal.

    >>> broken = [(torch.full((2, 4), torch.nan), torch.tensor([0, 1]))]
    >>> trainer = hl.Trainer(model, optimizer, loss_fn, hooks=[Recover()], progress=False)
    >>> print(trainer.fit(20 * train + broken + train, max_epochs=1).decisions[-1])
    epoch 1  step 64  Recover  roll back to step 40: the loss is nan
    """

    trigger = (BatchCompleted,)
    decides = ("snapshot_tags", "rollback_tags", "stop_after_step")

    _trusted: str | None
    _on_trial: str | None
    _snapshot_at: int  # the count of updates at the last snapshot or rollback
    _rollbacks: int  # since a snapshot was last trusted
    _buffers: Sizes | None  # at the last clean check
    _masks: list[str]  # the tensors that were not finite from the start

    def __init__(
        self, threshold: float = 4.0, *, every: int = 10, snapshot_every: int = 20, max_rollbacks: int = 10
    ) -> None:
        self._losses = Losses(threshold, _WINDOW, every)
        self.snapshot_every = checks.whole_number("Recover's snapshot_every", snapshot_every, at_least=1)
        self.max_rollbacks = checks.whole_number("Recover's max_rollbacks", max_rollbacks, at_least=1)
        self.parameters = {"threshold": threshold, "every": every}
        self.parameters |= {"snapshot_every": snapshot_every, "max_rollbacks": max_rollbacks}
        self.reset()

    @on(ModelReady)
    def _trust_the_start(self, event: ModelReady) -> TrainingDirective | None:
        checks.has_a_model(self, event)
        if self._trusted is not None:
            return None
        self._trusted = _TAGS[0]
        self._snapshot_at = updates_of(event)
        sizes = _tensors_of(event)
        self._masks = [name for name, size in zip(sizes, read(_largest(sizes)), strict=True) if not math.isfinite(size)]
        return snapshot(self._trusted)

    def __call__(self, event: BatchCompleted, /) -> TrainingDirective | None:
        is_due = self._losses.add(event)
        if self._buffers is None:  # the first batch shows what is usual for them
            self._buffers = _of_buffers(self._read(event)[1])
        if not is_due:
            return None
        losses, sizes = self._read(event)
        problem, is_finite = self._examine(event, losses, sizes, is_whole=True)
        if problem and not (is_finite and self._is_time_to_adapt):
            return self._roll_back(event, problem)
        if problem:
            self._losses.forget_the_level()
        self._losses.clear(event)
        self._losses.accept(losses)
        self._buffers = _of_buffers(sizes)
        if problem:
            return TrainingDirective(reason=f"{problem}, and stays there: that is the new normal")
        return self._take_a_snapshot(event) if updates_of(event) - self._snapshot_at >= self.snapshot_every else None

    @on(WeightsNeeded)
    def _check_early(self, event: WeightsNeeded) -> TrainingDirective | None:
        """If all is well, this changes nothing, so a run is the same however often it validates or saves."""
        if not self._losses.waiting:
            return None
        problem, is_finite = self._examine(event, *self._read(event), is_whole=False)
        return self._roll_back(event, problem) if problem and not (is_finite and self._is_time_to_adapt) else None

    @property
    def _is_time_to_adapt(self) -> bool:
        return self._rollbacks >= _ROLLBACKS_BEFORE_ADAPTING

    def _read(self, event: TrainingEvent) -> tuple[list[float], Sizes]:
        named = _tensors_of(event)
        count = len(self._losses.waiting)
        numbers = read([*self._losses.waiting, *_largest(named)])
        return mean_of_ranks(event.access.gather(numbers[:count])), dict(zip(named, numbers[count:], strict=True))

    def _examine(
        self, event: TrainingEvent, losses: list[float], sizes: Sizes, is_whole: bool
    ) -> tuple[str | None, bool]:
        """What is wrong on any rank, if anything, and whether all is finite."""
        broken = [
            f"{name} is not finite" for name in sizes if not math.isfinite(sizes[name]) and name not in self._masks
        ]
        grown = [
            f"{name} has grown from {before:.4g} to {sizes[name]:.4g}"
            for name, before in (self._buffers or {}).items()
            if sizes.get(name, 0) > _GROWTH * max(before, 1)
        ]
        everyone = event.access.gather((broken[:1], grown[:1]))
        problems = [
            self._losses.problem(losses, is_whole),
            *(text for found in everyone for text in [*found[0], *found[1]]),
        ]
        is_finite = all(map(math.isfinite, losses)) and not any(found[0] for found in everyone)
        return next(filter(None, problems), None), is_finite

    def _take_a_snapshot(self, event: TrainingEvent) -> TrainingDirective:
        if self._on_trial:
            self._trusted = self._on_trial
            self._rollbacks = 0
        self._on_trial = next(tag for tag in _TAGS if tag != self._trusted)
        self._snapshot_at = updates_of(event)
        return snapshot(self._on_trial)

    def _roll_back(self, event: TrainingEvent, problem: str) -> TrainingDirective:
        self._losses.clear(event)
        self._on_trial = None
        self._snapshot_at = updates_of(event)
        self._rollbacks += 1
        if self._rollbacks < self.max_rollbacks:
            return rollback(self._trusted, problem)
        return merge(
            rollback(self._trusted), stop(f"{problem}, and {self._rollbacks} rollbacks in a row have not helped")
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": self._losses.state_dict(),
            "snapshots": [self._trusted, self._on_trial, self._snapshot_at],
            "rollbacks": self._rollbacks,
            "buffers": self._buffers,
            "masks": list(self._masks),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._losses.load_state_dict(state["losses"])
        self._trusted, self._on_trial, self._snapshot_at = state["snapshots"]
        self._rollbacks = state["rollbacks"]
        self._buffers = state["buffers"]
        self._masks = list(state["masks"])

    def reset(self) -> None:
        self._losses.reset()
        self._trusted = None
        self._on_trial = None
        self._snapshot_at = 0
        self._rollbacks = 0
        self._buffers = None
        self._masks = []


def _tensors_of(event: TrainingEvent) -> dict[str, Tensor]:
    """All that training changes, each under the name that the journal would give it."""
    frozen = event.access.frozen.names(thorough=False)
    model = tensors.bare_model(event.model)
    named = {
        f"the weight {name}": tensor for name, tensor in tensors.named_parameters(model).items() if name not in frozen
    }
    named |= {f"the buffer {name}": tensor for name, tensor in model.named_buffers()}
    for number, optimizer in enumerate(event.optimizers):
        for index, state in enumerate(getattr(optimizer, "state", {}).values()):
            named |= {f"{key} {index} of optimizer {number}": tensor for key, tensor in state.items() if key != "step"}
    local = {name: tensor.to_local() if hasattr(tensor, "to_local") else tensor for name, tensor in named.items()}
    return {name: tensor for name, tensor in local.items() if _can_blow_up(tensor)}


def _can_blow_up(value: Any) -> bool:
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value) or value.layout != torch.strided:
        return False
    return value.is_floating_point() and value.element_size() > 1 and value.numel() > 0


@torch.no_grad()
def _largest(named: Mapping[str, Tensor]) -> list[Tensor]:
    sizes: dict[int, Tensor] = {}
    for (alike,) in tensors.foreach_groups(named.values()):
        largest = [tensor.abs().amax() for tensor in alike] if alike[0].is_cpu else torch._foreach_norm(alike, math.inf)
        sizes |= zip(map(id, alike), largest, strict=True)
    return [sizes[id(tensor)] for tensor in named.values()]


def _of_buffers(sizes: Sizes) -> Sizes:
    return {name: size for name, size in sizes.items() if name.startswith("the buffer") and math.isfinite(size)}
