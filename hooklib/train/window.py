"""The accumulation window, which must equal one big batch however many batches it gets, of whatever sizes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hooklib.backend import gradients
from hooklib.backend.ranks import Ranks
from hooklib.train.means import FOLD_AT, Means


class Window:
    """Each loss is weighted as if `length` batches like the first were to come, and the sum is put right at
    the end. With equal batches that is the usual `loss / length`, and nothing is left to put right.
    """

    def __init__(self, length: int, optimizer: Any, means: Means, ranks: Ranks) -> None:
        self.length, self.size = length, 0
        self.ranks_may_differ = False  # in the size of this batch
        self._optimizer, self._means, self._ranks = optimizer, means, ranks
        self._losses, self._weights = means["loss"].values, means["loss"].weights
        self._first: Any = 1  # the first batch's weight, the same on all ranks

    def divisor(self, weight: Any) -> Any:
        """What to divide the next loss by, or None for nothing."""
        if self.size == 0:
            self._first = weight
            if self._ranks.size > 1 and self._must_exchange(weight):
                self._first = self._ranks.mean(float(weight))
            elif type(weight) is int or self.length == 1:
                return None if self.length == 1 else self.length
        expected = _nonzero(self._first) * self.length
        return expected / weight if isinstance(weight, Tensor) or weight else float("inf")

    def add(self, loss: Tensor, weight: Any) -> None:
        self._losses.append(loss)
        self._weights.append(weight)
        self.size += 1

    def normalise(self) -> None:
        """Turn the accumulated gradients into those of the weighted mean over the window, on all ranks."""
        if self.size == 1:
            factor = self.length
        else:
            total = sum(self._weights[-self.size :])
            if self._ranks.size > 1:
                exchange = self._must_exchange(total)
                total = self._ranks.mean(float(total)) if exchange else self._first * self.size
            factor = _nonzero(self._first) * self.length / _nonzero(total)
        if isinstance(factor, Tensor) or factor != 1:
            with torch.no_grad():
                gradients.multiply(gradients.present(gradients.parameters_of(self._optimizer)), factor)

    def close(self, drop_values: bool) -> None:
        if drop_values:
            self._means.drop_last(self.size)
        self.size = 0
        if len(self._losses) >= FOLD_AT:
            self._means.fold()

    def _must_exchange(self, weight: Any) -> bool:
        return self.ranks_may_differ or type(weight) is not int


def _nonzero(weight: Any) -> Any:
    return torch.where(weight == 0, 1, weight) if isinstance(weight, Tensor) else weight or 1
