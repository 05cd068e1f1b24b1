"""Weighted means that are summed on the device, many batches at a time, and read once a row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hooklib.backend.devices import most_precise
from hooklib.core.metrics import Mean

FOLD_AT = 256


class RunningMean:
    """Adding a value costs two appends."""

    def __init__(self, device: torch.device) -> None:
        self.values: list[Any] = []
        self.weights: list[Any] = []
        self._device = device
        self._dtype = most_precise(device)
        # The sums of the weighted values that are finite and of their weights, then the same for the others.
        self._sums: Tensor | None = None

    def add(self, value: Any, weight: Any) -> None:
        self.values.append(value)
        self.weights.append(weight)
        if len(self.values) >= FOLD_AT:
            self.fold()

    def is_empty(self) -> bool:
        return not self.values and self._sums is None

    def fold(self) -> None:
        if self.values:
            weights = self._stacked(self.weights)
            weighted = torch.where(weights == 0, 0, self._stacked(self.values) * weights)
            finite = weighted.nan_to_num(0, 0, 0)
            their_weights = torch.where(finite == weighted, weights, 0)
            sums = torch.stack([finite, their_weights, weighted - finite, weights - their_weights]).sum(1)
            self._sums = sums if self._sums is None else self._sums + sums
            self.values.clear()
            self.weights.clear()

    def take(self) -> Tensor | None:
        self.fold()
        sums = self._sums
        self._sums = None
        return sums

    def is_finite(self) -> bool:
        """It folds nothing, so that asking does not change the order of the sums."""
        parts = [self._stacked(self.values)] if self.values else []
        parts += [] if self._sums is None else [self._sums]
        return all(part.isfinite().all() for part in parts)

    def drop_non_finite(self) -> None:
        self.fold()
        if self._sums is not None:
            finite = self._sums[:2]
            self._sums = torch.cat([finite, torch.zeros_like(finite)]) if finite[1] else None

    def state_dict(self) -> dict[str, Any]:
        """Unfolded, so that a resumed run adds the same numbers in the same order."""
        sums, not_finite = (None, None) if self._sums is None else self._sums.split(2)
        pending = {"values": self.values, "weights": self.weights}
        return {"sums": sums, "not_finite": not_finite} | {
            key: self._stacked(items).tolist() if items else [] for key, items in pending.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.values[:] = state["values"]
        self.weights[:] = state["weights"]
        self._sums = None
        if (sums := state["sums"]) is not None:
            not_finite = state.get("not_finite")
            others = torch.zeros_like(sums) if not_finite is None else not_finite
            self._sums = torch.cat([sums, others]).to(self._device, self._dtype)

    def _stacked(self, items: list[Any]) -> Tensor:
        kinds = set(map(type, items))
        if kinds <= {int, float}:
            return torch.tensor(items, dtype=self._dtype).to(self._device, non_blocking=self._device.type == "cuda")
        if kinds != {Tensor} or len({item.device for item in items}) > 1:
            items = [torch.as_tensor(item, dtype=self._dtype).to(self._device) for item in items]
        return torch.stack(items).to(self._device, self._dtype)


def _mean(total: float, count: float, other_total: float, other_count: float) -> Mean:
    count += other_count
    return Mean((total + other_total) / count if count else float("nan"), count)


class Means(dict[str, RunningMean]):
    def __init__(self, device: torch.device | None) -> None:
        device = device or torch.device("cpu")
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
        sums = {name: totals for name, mean in self.items() if (totals := mean.take()) is not None}
        read = torch.stack(list(sums.values())).tolist() if sums else []
        return {name: _mean(*totals) for name, totals in zip(sums, read, strict=True)}

    def state_dict(self) -> dict[str, Any]:
        return {name: mean.state_dict() for name, mean in self.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.take()
        for name, saved in state.items():
            self[name].load_state_dict(saved)
