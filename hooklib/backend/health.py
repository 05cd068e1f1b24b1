"""Whether a model's weights have diverged."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hooklib.backend import weights
from hooklib.backend.ranks import Ranks
from hooklib.backend.wrappers import is_module, local, named_parameters


class Health:
    """What is not trained may be infinite on purpose: a mask of `-inf`, or anything that was so from the start."""

    def __init__(self, model: Any, ranks: Ranks) -> None:
        self._model = model
        self._ranks = ranks
        self._meant = {name for name, tensor in self._split()[1].items() if not _values(tensor).isfinite().all()}

    def is_finite(self, further: Iterable[Tensor] = ()) -> bool:
        """All ranks must ask together. `further` tensors are judged as trained ones are."""
        trained, fixed = self._split()
        finite = all(_values(tensor).isfinite().all() for tensor in [*trained.values(), *further] if _is_judged(tensor))
        judged = [tensor for name, tensor in fixed.items() if name not in self._meant]
        finite = finite and all((_values(tensor) < math.inf).all() for tensor in judged)
        return not self._ranks.maximum(not finite)[0]

    def _split(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        if not is_module(self._model):
            return {}, {}
        named = named_parameters(self._model, aliases=True)
        trained = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
        state = weights.state(self._model)
        return trained, {name: value for name, value in state.items() if name not in trained and _is_judged(value)}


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
