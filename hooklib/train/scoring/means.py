"""Weighted means that are summed on the device, many batches at a time, and read once a row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hooklib.backend.devices import most_precise
from hooklib.run.state.means import Mean

FOLD_AT = 256


class RunningMean:
    """Adding a value costs two appends."""

    def __init__(self, device: torch.device) -> None:
        self.values: list[Any] = []
        self.weights: list[Any] = []
        self._device = device
        self._dtype = most_precise(device)
        self._sums: Tensor | None = None  # of the weighted values, and of the weights
        self._not_finite: Tensor | None = None  # the same for the values that are not, which a rollback drops

    def fold(self) -> None:
        if self.values:
            values = self._stacked(self.values)
            weights = self._stacked(self.weights)
            pairs = torch.stack([torch.where(weights == 0, 0, values * weights), weights])
            is_finite = pairs[0].isfinite()
            self._sums = _plus(self._sums, torch.where(is_finite, pairs, 0))
            self._not_finite = _plus(self._not_finite, torch.where(is_finite, 0, pairs))
            self.values.clear()
            self.weights.clear()

    def take(self) -> Tensor | None:
        self.fold()
        sums = self._sums if self._sums is None or self._not_finite is None else self._sums + self._not_finite
        self._sums = None
        self._not_finite = None
        return sums

    def is_finite(self) -> bool:
        """It folds nothing, so that asking does not change the order of the sums."""
        parts = [self._stacked(self.values)] if self.values else []
        parts += [] if self._not_finite is None else [self._not_finite]
        return all(part.isfinite().all() for part in parts)

    def drop_non_finite(self) -> None:
        self.fold()
        self._not_finite = None
        if self._sums is not None and not self._sums[1]:
            self._sums = None

    def state_dict(self) -> dict[str, Any]:
        """Unfolded, so that a resumed run adds the same numbers in the same order."""
        pending = {"values": self.values, "weights": self.weights}
        return {"sums": self._sums, "not_finite": self._not_finite} | {
            key: self._stacked(items).tolist() if items else [] for key, items in pending.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.values[:] = state["values"]
        self.weights[:] = state["weights"]
        self._sums = None if state["sums"] is None else state["sums"].to(self._device, self._dtype)
        self._not_finite = (
            None if state.get("not_finite") is None else state["not_finite"].to(self._device, self._dtype)
        )

    def _stacked(self, items: list[Any]) -> Tensor:
        kinds = set(map(type, items))
        if kinds <= {int, float}:
            return torch.tensor(items, dtype=self._dtype).to(self._device, non_blocking=self._device.type == "cuda")
        if kinds != {Tensor} or len({item.device for item in items}) > 1:
            items = [torch.as_tensor(item, dtype=self._dtype).to(self._device) for item in items]
        return torch.stack(items).to(self._device, self._dtype)


def _plus(sums: Tensor | None, pairs: Tensor) -> Tensor:
    added = torch.stack([pairs[0].sum(), pairs[1].sum()])
    return added if sums is None else sums + added


class Means(dict[str, RunningMean]):
    def __init__(self, device: torch.device) -> None:
        super().__init__(loss=RunningMean(device))
        self._device = device

    def __missing__(self, name: str) -> RunningMean:
        return self.setdefault(name, RunningMean(self._device))

    def add(self, values: Mapping[str, Any], weight: Any) -> None:
        """Tensors are copied, since one may own a large buffer, or be overwritten."""
        for name, value in values.items():
            self[name].values.append(value.detach().reshape(()).clone() if isinstance(value, Tensor) else float(value))
            self[name].weights.append(weight)

    def fold(self) -> None:
        for mean in self.values():
            mean.fold()

    def drop_non_finite(self) -> None:
        for mean in self.values():
            mean.drop_non_finite()

    def drop_last(self, count: int) -> None:
        for mean in self.values():
            kept = max(len(mean.values) - count, 0)
            del mean.values[kept:], mean.weights[kept:]

    def take(self) -> dict[str, Mean]:
        """The means since the last call, in one read from the device."""
        sums = {name: pair for name, mean in self.items() if (pair := mean.take()) is not None}
        read = torch.stack(list(sums.values())).tolist() if sums else []
        return {
            name: Mean(total / count if count else float("nan"), count)
            for name, (total, count) in zip(sums, read, strict=True)
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: mean.state_dict() for name, mean in self.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.take()
        for name, saved in state.items():
            self[name].load_state_dict(saved)
