"""The accumulation window, which must equal one big batch however many batches it gets, of whatever sizes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hooklib.backend import gradients
from hooklib.backend.means import FOLD_AT, Means
from hooklib.backend.ranks import Ranks


class Window:
    """Each loss is weighted as if `length` batches like the first were to come, and the sum is put right at
    the end. With equal batches that is the usual `loss / length`, and nothing is left to put right.
    """

    def __init__(self, length: int, optimizers: list[Any], means: Means, ranks: Ranks) -> None:
        self.length = length
        self.size = 0
        self.weighs_first_batch = length > 1 or ranks.size > 1  # if not, that needs no `divisor`
        self._optimizers = optimizers
        self._means = means
        self._ranks = ranks
        self._sizes_agree = True
        self._losses = means["loss"].values
        self._weights = means["loss"].weights
        self._first: Any = 1  # the first batch's weight, the same on all ranks
        self._has_last_batch = False

    def expect(self, sizes_agree: bool) -> None:
        """Whether the ranks' batches will be of one size, but for an epoch's last."""
        self._sizes_agree = sizes_agree

    def divisor(self, weight: Any, is_last: bool) -> Any:
        """What to divide the next loss by, or None for nothing."""
        self._has_last_batch = is_last
        if self.size == 0:
            self._first = weight
            if self._ranks.size > 1 and self._must_exchange(weight):
                self._first = self._ranks.mean(float(weight))
            elif self.length == 1:
                return None
            elif type(weight) is int:
                return self.length
        elif not self.weighs_first_batch:  # a hook has deferred the update
            self._first = self._weights[-self.size]
        expected = _nonzero(self._first) * self.length
        return expected / weight if isinstance(weight, Tensor) or weight else float("inf")

    def add(self, loss: Tensor, weight: Any) -> None:
        self._losses.append(loss)
        self._weights.append(weight)
        self.size += 1

    def normalise(self) -> None:
        """Turn the accumulated gradients into those of the weighted mean over the window, on all ranks."""
        factor = self.length if self.size == 1 else _nonzero(self._first) * self.length / _nonzero(self._total())
        if isinstance(factor, Tensor) or factor != 1:
            with torch.no_grad():
                gradients.multiply(gradients.gradients_of(gradients.parameters_of(self._optimizers)), factor)

    def close(self, drop_values: bool) -> None:
        if drop_values:
            self._means.drop_last(self.size)
        self.size = 0
        if len(self._losses) >= FOLD_AT:
            self._means.fold()

    def _total(self) -> Any:
        """The window's weight, as a mean over the ranks."""
        total = sum(self._weights[-self.size :])
        if self._ranks.size == 1:
            return total
        return self._ranks.mean(float(total)) if self._must_exchange(total) else self._first * self.size

    def _must_exchange(self, weight: Any) -> bool:
        return self._has_last_batch or not self._sizes_agree or type(weight) is not int


def _nonzero(weight: Any) -> Any:
    return torch.where(weight == 0, 1, weight) if isinstance(weight, Tensor) else weight or 1
