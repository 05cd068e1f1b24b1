"""Whether a model's weights have diverged."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hooklib.backend import trees, weights
from hooklib.backend.wrappers import is_module, local, named_parameters


class Health:
    """What is not trained may be infinite on purpose: a mask of `-inf`, or anything that was so from the start."""

    def __init__(self, model: Any) -> None:
        self._model = model
        entries = weights.state(model) if is_module(model) else {}
        trained = self.trained()
        judged = {name: value for name, value in entries.items() if name not in trained and _is_judged(value)}
        self._meant = {name for name, tensor in judged.items() if not all(map(math.isfinite, _extremes(tensor)))}

    def trained(self) -> set[str]:
        named = named_parameters(self._model, aliases=True) if is_module(self._model) else {}
        return {name for name, parameter in named.items() if parameter.requires_grad}

    def is_finite(self, checkpoint: Mapping[str, Any], trained: set[str]) -> bool:
        """Whether this rank's part of its weights is."""
        live = checkpoint.get("model", {}) | checkpoint.get("live_weights", {})
        saved = {name: value for name, value in live.items() if _is_judged(value)}
        strict = [value for name, value in saved.items() if name in trained]
        strict += filter(_is_judged, trees.tree_leaves(checkpoint.get("outside", {})))
        others = [value for name, value in saved.items() if name not in trained and name not in self._meant]
        is_finite = all(math.isfinite(extreme) for tensor in strict for extreme in _extremes(tensor))
        return is_finite and all(extreme < math.inf for tensor in others for extreme in _extremes(tensor))


def _extremes(tensor: Tensor) -> list[float]:
    """Both are NaN if any value is."""
    values = _values(tensor)
    return [float(extreme) for extreme in values.aminmax()] if values.numel() else []


def _is_judged(value: Any) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value) or value.is_meta:
        return False
    is_packed = value.element_size() == 1 and not str(value.dtype).startswith("torch.float8")
    return (value.is_floating_point() and not is_packed) or value.is_complex()


def _values(tensor: Tensor) -> Tensor:
    """This rank's numbers, in a form that torch can compare."""
    values: Tensor = local([tensor.detach()])[0]
    if values.layout != torch.strided:
        values = values.to_sparse_coo().coalesce().values()
    if values.is_complex():
        return values.abs()
    return values.float() if values.element_size() == 1 else values
