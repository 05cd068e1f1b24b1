"""Hooks that change what is learnt from a batch: `Mixup` and `Distill`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from attrs import evolve
from torch import Tensor, nn
from torch.nn import functional

from hooklib import tensors
from hooklib.core import checks
from hooklib.core.events import BatchPrepared, LossComputed, ModelReady, TrainingEvent
from hooklib.core.hooks.hook import TrainerHook
from hooklib.core.transformers.payload import around
from hooklib.core.transformers.routing import on, priority


class Mixup(TrainerHook):
    """Mixes each batch with a shuffled copy of itself, and the two losses in the same shares.

    Args:
        alpha: The share is drawn from Beta(alpha, alpha), and then the order, both from torch's random stream.

    >>> Mixup(alpha=0.4) | hl.until(epoch=90)
    Mixup(alpha=0.4) | until(epoch=90)
    """

    trigger = (BatchPrepared,)
    decides = ()

    _mixed: tuple[int | None, float, Tensor] | None

    def __init__(self, alpha: float = 0.2) -> None:
        self.alpha = checks.number("Mixup's alpha", alpha, "(0, inf)")
        self.parameters = {"alpha": alpha}
        self.reset()

    def __call__(self, event: BatchPrepared, /) -> BatchPrepared:
        mixable = [leaf for leaf in tensors.tree_leaves(event.inputs) if _is_float(leaf)]
        if not mixable or event.targets is None or isinstance(event.inputs, Mapping):
            raise TypeError(
                "Mixup needs batches (*inputs, targets) with floating-point inputs. Tokens cannot be mixed."
            )
        share = float(torch.distributions.Beta(self.alpha, self.alpha).sample())
        order = torch.randperm(len(mixable[0])).to(mixable[0].device, non_blocking=True)
        self._mixed = _batch_number(event), share, order
        inputs = tensors.tree_map(lambda x: share * x + (1 - share) * x[order] if _is_float(x) else x, event.inputs)
        return evolve(event, inputs=inputs)

    @on(ModelReady)
    def _check_loss(self, event: ModelReady) -> None:
        if event.access.loss_fn is None:
            raise ValueError("Mixup needs to call the loss on other targets: use a Trainer with loss_fn, not step_fn.")

    @priority(float("-inf"))  # before the terms that other hooks add, which are not to be mixed
    @on(LossComputed)
    def _mix_losses(self, event: LossComputed) -> LossComputed | None:
        if self._mixed is None or self._mixed[0] != _batch_number(event):
            return None
        _, share, order = self._mixed
        other = event.access.loss_fn(event.outputs, tensors.tree_map(lambda y: y[order], event.targets))
        return evolve(
            event, loss=share * event.loss + (1 - share) * (other["loss"] if isinstance(other, Mapping) else other)
        )

    def reset(self) -> None:
        self._mixed = None


class Distill(TrainerHook):
    """Makes the loss `(1 - weight) * loss + weight * temperature**2 * KL(teacher || student)`.

    Classes are the last dimension of the outputs.

    Args:
        teacher: The model to learn from. It is called as the student was, in eval mode and without gradients.
        temperature: What both models' logits are divided by.
        weight: The share of the teacher's term in the loss.

    >>> Distill(torch.nn.Linear(4, 3), temperature=4.0).parameters
    {'temperature': 4.0, 'weight': 0.5}
    """

    trigger = (LossComputed,)
    decides = ()
    _calls: tuple[tuple[Any, Any, Any], ...] = ()  # of the student in this pass: args, kwargs and outputs

    def __init__(self, teacher: nn.Module, temperature: float = 2.0, weight: float = 0.5) -> None:
        if not isinstance(teacher, nn.Module):
            raise TypeError(f"Distill's teacher must be a torch model, not {teacher!r}.")
        self.teacher = teacher
        self.temperature = checks.number("Distill's temperature", temperature, "(0, inf)")
        self.weight = checks.number("Distill's weight", weight, "[0, 1]")
        self.parameters = {"temperature": temperature, "weight": weight}

    def __call__(self, event: LossComputed, /) -> LossComputed:
        if event.inputs is None or event.outputs is None:
            raise ValueError(
                "Distill needs the batch's inputs and outputs. Return 'outputs' from step_fn, or emit both."
            )
        args, kwargs = self._arguments(event)
        with torch.no_grad(), tensors.preserved_modes(self.teacher):
            self.teacher.eval()
            taught = self.teacher(*args, **kwargs)
        self._calls = ()
        student = self._softened(event.outputs)
        teacher = self._softened(taught)
        divergence = functional.kl_div(student, teacher, reduction="batchmean", log_target=True)
        return evolve(event, loss=(1 - self.weight) * event.loss + self.weight * self.temperature**2 * divergence)

    @around("batch", optional=True)
    @contextmanager
    def _watch_the_student(self, event: TrainingEvent) -> Iterator[None]:
        def note(model: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
            self._calls = (*self._calls, (args, kwargs, outputs))

        try:
            with event.model.register_forward_hook(note, with_kwargs=True):
                yield
        finally:
            self._calls = ()

    def _arguments(self, event: LossComputed) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """Those of the student's call that gave these outputs. In your own loop, they follow from the inputs."""
        wanted = tensors.tree_leaves(event.outputs)[0]
        giving = [call for call in self._calls if any(leaf is wanted for leaf in tensors.tree_leaves(call[2]))]
        if giving or len(self._calls) == 1:
            args, kwargs, _ = (giving or self._calls)[0]
            return args, kwargs
        if isinstance(event.inputs, Mapping):
            return (), event.inputs
        return event.inputs if isinstance(event.inputs, tuple) else (event.inputs,), {}

    @on(ModelReady)
    def _move_teacher(self, event: ModelReady) -> None:
        self.teacher.to(event.access.device)

    def _softened(self, outputs: Any) -> Tensor:
        logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs
        precise = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return functional.log_softmax(precise.flatten(0, -2) / self.temperature, dim=-1)


def _batch_number(event: BatchPrepared | LossComputed) -> int | None:
    return event.identity.global_batch_step if event.identity else None


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
