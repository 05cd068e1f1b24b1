"""From a batch to a loss: the forms that batches, models and loss functions may have."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hooklib.backend import devices, trees
from hooklib.backend.data.batches import MASKED, are_class_labels, count_of_labels
from hooklib.backend.models import is_causal
from hooklib.backend.plain import has_state_dict
from hooklib.backend.weights import copy_of
from hooklib.backend.wrappers import uses_cuda_graphs
from hooklib.core.hooks import signatures

_NOT_REPORTED = ("loss", "weight", "outputs", "targets")
# Losses whose result shares its memory with nothing, and so can be kept without a copy. That of `mse_loss` cannot.
_NEW_SCALARS = (nn.functional.cross_entropy, nn.functional.nll_loss, nn.CrossEntropyLoss, nn.NLLLoss)
_EXTRA = "_extra_state"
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
        self.gives_a_new_scalar = any(known is loss_fn or known is type(loss_fn) for known in _NEW_SCALARS)
        self.modules = SideModules([loss_fn, step_fn, *metric_functions], model, device)
        self._shifts_labels = is_causal(model)
        self.uses_cuda_graphs = uses_cuda_graphs(model, loss_fn, step_fn)

    def own_state(self) -> dict[str, Any]:
        """The objects behind `loss_fn` and `step_fn` that keep their state themselves, as for `state=`."""
        owners = {"loss_fn": self.loss_fn, "step_fn": self.step_fn}
        owners = {name: getattr(function, "__self__", function) for name, function in owners.items()}
        return {
            name: owner
            for name, owner in owners.items()
            if has_state_dict(owner) and type(owner).state_dict is not nn.Module.state_dict  # type: ignore[union-attr]
        }

    def forward(self, model: Any, batch: Any, inputs: Any) -> tuple[Any, Any]:
        """The outputs, and with `step_fn` what it returned."""
        if self.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        if self.step_fn is not None:
            result = self.step_fn(model, batch)
            return result.get("outputs", result.get("logits")) if isinstance(result, Mapping) else None, result
        if inputs is not batch:
            return model(inputs) if len(batch) == 2 else model(*inputs), None
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"A batch must be (*inputs, targets) or a mapping, not this {type(batch).__name__}. "
                "For any other form, pass step_fn=lambda model, batch: loss."
            )
        return model(**inputs), None

    def loss(
        self, outputs: Any, result: Any, batch: Any, targets: Any, is_weighed: bool
    ) -> tuple[Tensor, Extras | None]:
        """The loss, and the mapping that it came in, if any. Only if it `is_weighed` are single labels counted."""
        if self.loss_fn is not None:
            result = self.loss_fn(outputs, batch if targets is None else targets)
        elif self.step_fn is None:
            result = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", None)
            if result is None:
                raise TypeError("The model's output has no loss. Pass loss_fn, or put 'labels' in the batch.")
        if isinstance(result, Tensor) and not result.ndim:
            return result, self._count_of_labels(targets) if is_weighed or getattr(targets, "ndim", 0) > 1 else None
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

    def _count_of_labels(self, labels: Any) -> Extras | None:
        """Cross-entropy, ours or a Transformers model's own, is a mean over the labels that are not masked."""
        loss_fn = self.loss_fn
        if self.step_fn is not None or not are_class_labels(labels):
            return None
        if loss_fn is None:
            return {"weight": count_of_labels(labels, self._shifts_labels)}
        is_a_mean = type(loss_fn) is nn.CrossEntropyLoss and loss_fn.reduction == "mean" and loss_fn.weight is None
        if is_a_mean or loss_fn is nn.functional.cross_entropy:
            return {"weight": count_of_labels(labels, masked=getattr(loss_fn, "ignore_index", MASKED))}
        return None


def reported(extras: Extras | None) -> dict[str, Any]:
    """The further values that came with the loss."""
    values = {name: value for name, value in (extras or {}).items() if name not in (*_NOT_REPORTED, "logits")}
    for name, value in values.items():
        if not (isinstance(value, int | float) or math.prod(getattr(value, "shape", (0,))) == 1):
            raise TypeError(
                f"{name!r} came with the loss, so it is reported, and must be one number. Reduce it or leave it out."
            )
    return values


class SideModules:
    """The modules behind `loss_fn`, `step_fn` and metrics.

    They go to the device. What training changes in them, such as a running centre or a momentum teacher, is saved.
    """

    def __init__(self, functions: Iterable[Any], model: nn.Module, device: torch.device) -> None:
        modules = [module for function in functions for module in _behind(function)]
        inside = set(model.modules())
        devices.move_modules(modules, device, leaving=inside)
        self._device = device
        self._parts = {
            f"{index}.{name}": part
            for index, module in enumerate(modules)
            for name, part in module.named_modules()
            if part not in inside
        }
        self._at_first = {key: trees.fingerprint(value) for key, value in self._entries().items()}

    def state_dict(self) -> dict[tuple[str, str], Any]:
        entries = self._entries().items()
        return {key: value for key, value in entries if trees.fingerprint(value) != self._at_first.get(key)}

    def load_state_dict(self, state: Mapping[tuple[str, str], Any]) -> None:
        for (key, name), value in state.items():
            part = self._parts.get(key)
            if part is not None and name == _EXTRA:
                part.set_extra_state(copy.deepcopy(value))
            elif isinstance(parameter := getattr(part, name, None), nn.Parameter):
                parameter.detach().copy_(value)
            elif hasattr(part, name):
                setattr(part, name, value.to(self._device))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """A context after which they are as they were."""
        before = trees.tree_map(copy_of, self._entries())
        try:
            yield
        finally:
            self.load_state_dict(before)

    def _entries(self) -> dict[tuple[str, str], Any]:
        entries: dict[tuple[str, str], Any] = {}
        for key, part in self._parts.items():
            tensors = [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]
            entries |= {(key, name): tensor.detach() for name, tensor in tensors if not nn.parameter.is_lazy(tensor)}
            if type(part).get_extra_state is not nn.Module.get_extra_state:
                entries[key, _EXTRA] = part.get_extra_state()
        return entries


def _behind(function: Any) -> list[nn.Module]:
    """The module that it is, or is a method of, or that a `partial` has been given."""
    if isinstance(function, functools.partial):
        given = [function.func, *function.args, *function.keywords.values()]
        return [module for argument in given for module in _behind(argument)]
    owner = getattr(function, "__self__", function)
    return [owner] if isinstance(owner, nn.Module) else []
