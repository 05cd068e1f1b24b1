"""From a batch to a loss: the forms that batches, models and loss functions may have."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hooklib.backend import cuda_graphs
from hooklib.core.hooks import signatures
from hooklib.train.data.batches import size_of
from hooklib.train.scoring.modules import SideModules

_TARGET_KEYS = ("labels", "targets")
_NOT_REPORTED = ("loss", "weight", "outputs", "targets")
# Losses whose result shares its memory with nothing, and so can be kept without a copy. That of `mse_loss` cannot.
_NEW_SCALARS = (nn.functional.cross_entropy, nn.functional.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)
Extras = Mapping[str, Any]
__tracebackhide__ = True


class Objective:
    def __init__(
        self,
        loss_fn: Callable[..., Any] | None,
        step_fn: Callable[..., Any] | None,
        metric_functions: Iterable[Any],
        model: nn.Module,
        device: torch.device,
    ) -> None:
        if loss_fn is not None and step_fn is not None:
            raise ValueError("step_fn replaces loss_fn. Give one of them.")
        if isinstance(loss_fn, type):
            raise TypeError(f"loss_fn must be a function or an instance. Call it: {loss_fn.__name__}().")
        if loss_fn is not None:
            signatures.expect(loss_fn, 2, "loss_fn", "f(outputs, targets)")
        if step_fn is not None:
            signatures.expect(step_fn, 2, "step_fn", "f(model, batch)")
        self.loss_fn = loss_fn
        self.step_fn = step_fn
        self.gives_a_new_scalar = any(one is loss_fn or one is type(loss_fn) for one in _NEW_SCALARS)
        self.modules = SideModules([loss_fn, step_fn, *metric_functions], model, device)
        self.uses_cuda_graphs = cuda_graphs.are_used_by(model, loss_fn, step_fn)

    def split(self, batch: Any) -> tuple[Any, Any]:
        """The inputs and the targets. Several inputs make a tuple."""
        if isinstance(batch, (tuple, list)) and len(batch) > 1:
            return (batch[0], batch[1]) if len(batch) == 2 else (tuple(batch[:-1]), batch[-1])
        if isinstance(batch, Mapping):
            return batch, next((batch[key] for key in _TARGET_KEYS if key in batch), None)
        if self.step_fn is None:
            raise TypeError(
                f"A batch must be (*inputs, targets) or a mapping, not this {type(batch).__name__}. "
                "For any other form, pass step_fn=lambda model, batch: loss."
            )
        return batch, None

    def join(self, batch: Any, inputs: Any, targets: Any) -> Any:
        """A batch in the form of `batch`, from what hooks have made of its parts."""
        if isinstance(batch, (tuple, list)) and len(batch) > 1:
            parts = [*inputs, targets] if len(batch) > 2 else [inputs, targets]
            return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
        if isinstance(inputs, Mapping) and targets is not self.split(batch)[1]:
            return {**inputs, next((key for key in _TARGET_KEYS if key in inputs), "labels"): targets}
        return inputs

    def forward(self, model: Any, batch: Any, inputs: Any) -> tuple[Any, Any]:
        """The outputs, and with `step_fn` what it returned."""
        if self.uses_cuda_graphs:
            cuda_graphs.begin_pass()
        if self.step_fn is not None:
            result = self.step_fn(model, batch)
            return result.get("outputs", result.get("logits")) if isinstance(result, Mapping) else None, result
        if inputs is batch:
            return model(**inputs), None
        return model(inputs) if len(batch) == 2 else model(*inputs), None

    def loss(self, outputs: Any, result: Any, batch: Any, targets: Any) -> tuple[Tensor, Extras | None]:
        """The loss, and the mapping that it came in, if any."""
        if self.loss_fn is not None:
            result = self.loss_fn(outputs, batch if targets is None else targets)
        elif self.step_fn is None:
            result = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
            if result is None:
                raise TypeError("The model's output has no loss. Pass loss_fn, or put 'labels' in the batch.")
        if isinstance(result, Tensor) and not result.ndim:
            return result, None
        extras = result if isinstance(result, Mapping) else None
        loss = result if extras is None else extras.get("loss")
        if not isinstance(loss, Tensor):
            got = f"a mapping of {list(extras)}" if extras is not None else f"a {type(loss).__name__}"
            raise TypeError(f"The loss must be a tensor, or a mapping with one under 'loss', not {got}.")
        if loss.numel() != 1:
            raise ValueError(
                f"The loss must be a scalar, but has the shape {tuple(loss.shape)}. Reduce it with .mean()."
            )
        return loss.reshape(()), extras


def weight_of(batch: Any, targets: Any, extras: Extras | None) -> Any:
    """What the batch counts for: the `weight` that came with the loss, or else its size."""
    if extras is not None and "weight" in extras:
        weight = extras["weight"]
        return weight.detach().reshape(()).to(torch.float32, copy=True) if isinstance(weight, Tensor) else float(weight)
    if isinstance(targets, Tensor) and (shape := targets.shape):
        return shape[0]
    return size_of(batch)


def reported(extras: Extras | None) -> dict[str, Any]:
    """The further values that came with the loss."""
    values = {name: value for name, value in (extras or {}).items() if name not in (*_NOT_REPORTED, "logits")}
    for name, value in values.items():
        if not (isinstance(value, int | float) or math.prod(getattr(value, "shape", (0,))) == 1):
            raise TypeError(
                f"{name!r} came with the loss, so it is reported, and must be one number. Reduce it or leave it out."
            )
    return values
