"""The loss and the metrics of one stream of batches."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from attrs import frozen
from torch import Tensor

from hooklib.backend import trees
from hooklib.backend.means import Means
from hooklib.backend.ranks import Ranks, reduce_means
from hooklib.backend.wrappers import is_a
from hooklib.core.hooks import signatures
from hooklib.core.metrics import Mean, as_number
from hooklib.core.text.reprs import name_of, show_call
from hooklib.train.objective import Extras, reported

__tracebackhide__ = True


def named_metrics(metrics: Any) -> dict[str, Any]:
    """The `metrics` argument as a dict by name. Those in a list are named after their function or class."""
    if metrics is None:
        return {}
    if isinstance(metrics, str) or not (hasattr(metrics, "items") or isinstance(metrics, list | tuple)):
        raise TypeError(
            f"metrics maps names to functions or torchmetrics objects, as in {{'accuracy': f}}, not {metrics!r}."
        )
    pairs: Iterable[tuple[str, Any]] = (
        metrics.items() if hasattr(metrics, "items") else ((name_of(m), m) for m in metrics)
    )
    named: dict[str, Any] = {}
    for name, metric in pairs:
        if not isinstance(name, str) or name == "loss" or name in named:
            raise ValueError(f"A metric cannot be named {name!r} here. Give each a name of its own.")
        if isinstance(metric, type):
            raise TypeError(f"The metric {name!r} is a class. Call it: {metric.__name__}(...).")
        if _is_a_function(metric):
            signatures.expect(metric, 2, f"The metric {name!r}", "f(outputs, targets)")
        named[name] = metric
    return named


def metric_functions(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Those that give a value for each batch."""
    return {name: metric for name, metric in metrics.items() if _is_a_function(metric)}


def batch_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Those that training has too."""
    return {name: metric for name, metric in metrics.items() if not isinstance(metric, DatasetMetric)}


class Scores:
    def __init__(self, metrics: Mapping[str, Any], device: torch.device, ranks: Ranks) -> None:
        self.means = Means(device)
        self._ranks = ranks
        self._device = device
        self._functions = metric_functions(metrics)
        self._objects = {name: copy.deepcopy(metric) for name, metric in metrics.items() if _accumulates(metric)}
        for metric in self._objects.values():
            metric.reset()
            if hasattr(metric, "to"):
                metric.to(device)
        self._of_the_whole = {
            name: metric.function for name, metric in metrics.items() if isinstance(metric, DatasetMetric)
        }
        self._kept: list[tuple[Any, Any]] = []  # for those, each batch's outputs and targets
        self.has_metrics = bool(metrics)

    @torch.no_grad()
    def add_values(self, outputs: Any, targets: Any, extras: Extras | None, weight: Any) -> None:
        """Add what came with the loss, and what the metric functions give."""
        values = reported(extras)
        arguments = _arguments(outputs, targets, extras) if self._functions else ()
        for name, function in self._functions.items():
            value = _scored(function, *arguments)
            if not isinstance(value, Tensor):
                value = as_number(name, value)
            values[name] = value.float().mean() if isinstance(value, Tensor) and value.ndim else value
        self.means.add(values, weight)

    def update_objects(self, outputs: Any, targets: Any, extras: Extras | None) -> None:
        """They get copies, since some keep what they are given."""
        if self._of_the_whole:
            self._kept.append(on_host(_arguments(outputs, targets, extras)))
        if self._objects:
            with torch.no_grad():
                arguments = [_copied(argument) for argument in _arguments(outputs, targets, extras)]
                for metric in self._objects.values():
                    _scored(metric.update, *arguments)

    def take(self, prefix: str) -> dict[str, float]:
        """The values since the last call, over all ranks. Empty if there was no batch."""
        values = reduce_means(self._ranks, self.means.take())
        if values and self._objects:
            computed = self._computed()
            for metric in self._objects.values():
                metric.reset()
            values |= reduce_means(self._ranks, {n: Mean(as_number(prefix + n, v)) for n, v in computed.items()})
        if values and self._of_the_whole:
            kept = [pair for pairs in self._ranks.gather(self._kept) for pair in pairs]
            values |= self._ranks.on_first(lambda: self._on_the_whole(kept, prefix))
        return {prefix + name: value for name, value in values.items()}

    def _on_the_whole(self, kept: list[tuple[Any, Any]], prefix: str) -> dict[str, float]:
        outputs, targets = joined(kept)
        results = _flattened(
            {name: _scored(function, outputs, targets) for name, function in self._of_the_whole.items()}
        )
        return {name: as_number(prefix + name, value) for name, value in results.items()}

    def names(self, prefix: str) -> list[str]:
        """What the metric objects' values will be called, which only computing them tells."""
        with warnings.catch_warnings(action="ignore"):  # that there is nothing to compute from yet
            return [prefix + name for name in self._computed()]

    def _computed(self) -> dict[str, Any]:
        return _flattened({name: metric.compute() for name, metric in self._objects.items()})

    def state_dict(self) -> dict[str, Any]:
        objects = {
            name: [{key: copy.copy(value) for key, value in part.metric_state.items()} for part in _parts(metric)]
            for name, metric in self._objects.items()
        }
        return {"means": self.means.state_dict(), "objects": objects}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.means.load_state_dict(state["means"])
        for name, metric in self._objects.items():
            for part, saved in zip(_parts(metric), state["objects"].get(name, ()), strict=False):
                for key, value in saved.items():
                    setattr(part, key, trees.tree_map(lambda tensor: tensor.to(self._device), value))
                part._update_count = 1  # or it would warn that nothing was added


def _flattened(results: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, result in results.items():
        flat |= (
            {f"{name}_{key}": value for key, value in result.items()} if isinstance(result, Mapping) else {name: result}
        )
    return flat


def _is_a_function(metric: Any) -> bool:
    return not _accumulates(metric) and not isinstance(metric, DatasetMetric)


def _accumulates(metric: Any) -> bool:
    return all(hasattr(metric, name) for name in ("update", "compute", "reset"))


def _parts(metric: Any) -> list[Any]:
    """The torchmetrics objects in `metric`. Their own `state_dict` leaves their sums out."""
    return [module for module in metric.modules() if is_a(module, "Metric")] if hasattr(metric, "modules") else []


def _arguments(outputs: Any, targets: Any, extras: Extras | None) -> tuple[Any, Any]:
    if outputs is None:
        raise ValueError("metrics need the model's outputs. Have step_fn return {'loss': ..., 'outputs': ...}.")
    plain = type(outputs) in (Tensor, tuple, list, dict)
    return trees.tree_map(_detached, outputs) if plain else outputs, (extras or {}).get("targets", targets)


def _scored(metric: Callable[[Any, Any], Any], outputs: Any, targets: Any) -> Any:
    """A metric that cannot work with a `ModelOutput` gets its logits."""
    try:
        return metric(outputs, targets)
    except (AttributeError, TypeError, ValueError, KeyError):
        if not isinstance(outputs, Mapping) or not isinstance(outputs.get("logits"), Tensor):
            raise
        return metric(_detached(outputs["logits"]), targets)


def _copied(argument: Any) -> Any:
    return argument.clone() if isinstance(argument, Tensor) else argument


def _detached(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.detach().float() if leaf.dtype in (torch.float16, torch.bfloat16) else leaf.detach()


def dataset_metric(f: Callable[[Any, Any], Any]) -> DatasetMetric:
    """A metric for `Trainer` that is computed once, on all of a validation set.

    It is for AUROC, macro F1 and the like, which a mean over batches gets wrong. It has no training column.

    Args:
        f: A function `f(outputs, targets)` of tensors on the CPU, which returns a number or a mapping of them.
            scikit-learn's functions take the targets first, so wrap them.

    >>> largest = dataset_metric(lambda outputs, targets: len(targets))
    >>> hl.Trainer(model, optimizer, loss_fn, metrics={"samples": largest}).evaluate(train)["samples"]
    24.0
    """
    signatures.expect(f, 2, "dataset_metric", "f(outputs, targets)")
    return DatasetMetric(f)


@frozen(eq=False, repr=False)
class DatasetMetric:
    function: Callable[[Any, Any], Any]

    @property
    def __name__(self) -> str:
        return name_of(self.function)

    def __repr__(self) -> str:
        return show_call("dataset_metric", self.function)


def on_host(outputs: Any) -> Any:
    """A copy, in at least fp32."""

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        is_half = leaf.dtype in (torch.float16, torch.bfloat16)
        return leaf.detach().to("cpu", torch.float32 if is_half else leaf.dtype, copy=True)

    return trees.tree_map(copy, outputs)


def joined(parts: Sequence[Any]) -> Any:
    """The batches' outputs as one, in their own structure. What has no axis, such as a loss, gets one by batch."""
    columns = zip(*(list(trees.with_paths(part, _is_by_sample)) for part in parts), strict=True)
    try:
        leaves = iter([_joined_leaves([leaf for _, leaf in column]) for column in columns])
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"The batches' outputs cannot be joined along their first axis ({error}). "
            "Pad all batches to one length, or return outputs of one shape for each sample."
        ) from error
    return trees.tree_map(lambda leaf: next(leaves), parts[0], is_leaf=_is_by_sample)


def _is_by_sample(value: Any) -> bool:
    """Whether it is a list with an item for each sample, such as texts or a detector's boxes, and no structure."""
    return isinstance(value, list) and not all(isinstance(item, Tensor) and item.ndim for item in value)


def _joined_leaves(leaves: list[Any]) -> Any:
    first = leaves[0]
    if isinstance(first, Tensor):
        return torch.cat(leaves) if first.ndim else torch.stack(leaves)
    if isinstance(first, list):
        return [item for leaf in leaves for item in leaf]
    return None if first is None else leaves
