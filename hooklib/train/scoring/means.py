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

    def fold(self) -> None:
        if self.values:
            values = self._stacked(self.values)
            weights = self._stacked(self.weights)
            sums = torch.stack([torch.where(weights == 0, 0, values * weights).sum(), weights.sum()])
            self._sums = sums if self._sums is None else self._sums + sums
            self.values.clear()
            self.weights.clear()

    def take(self) -> Tensor | None:
        self.fold()
        sums = self._sums
        self._sums = None
        return sums

    def state_dict(self) -> dict[str, Any]:
        """Unfolded, so that a resumed run adds the same numbers in the same order."""
        pending = {"values": self.values, "weights": self.weights}
        return {"sums": self._sums} | {
            key: self._stacked(items).tolist() if items else [] for key, items in pending.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.values[:] = state["values"]
        self.weights[:] = state["weights"]
        self._sums = None if state["sums"] is None else state["sums"].to(self._device, self._dtype)

    def _stacked(self, items: list[Any]) -> Tensor:
        kinds = set(map(type, items))
        if kinds <= {int, float}:
            return torch.tensor(items, dtype=self._dtype).to(self._device, non_blocking=self._device.type == "cuda")
        if kinds != {Tensor} or len({item.device for item in items}) > 1:
            items = [torch.as_tensor(item, dtype=self._dtype).to(self._device) for item in items]
        return torch.stack(items).to(self._device, self._dtype)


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
