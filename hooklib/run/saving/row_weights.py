"""The weights of a row that has asked for a save, kept until the loop is at a point where it can be written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attrs import define

from hooklib.backend import trees
from hooklib.backend.optimizers import evaluation_weights
from hooklib.backend.ranks import Ranks
from hooklib.backend.weights import WeightsCopy, copy_of
from hooklib.backend.wrappers import local
from hooklib.core.access import TrainingAccess


@define
class RowWeights:
    epoch: int
    step: int
    weights: WeightsCopy
    averaged: dict[str, Any]

    @classmethod
    def take(cls, access: TrainingAccess, epoch: int, step: int) -> RowWeights:
        with evaluation_weights(access.optimizers):
            weights = WeightsCopy.take(access.model, None, access.frozen)
        copies = {id(tensor): copy_of(tensor) for tensor in access.averaged_weights.values()}
        return cls(epoch, step, weights, {name: copies[id(tensor)] for name, tensor in access.averaged_weights.items()})

    @classmethod
    def load(cls, access: TrainingAccess, saved: Mapping[str, Any]) -> RowWeights:
        """What `apart_from` gave, once the run has been given that checkpoint."""
        row = cls.take(access, saved["epoch"], saved["step"])
        row.weights.model.update(saved["model"])
        row.averaged.update(saved["averaged"])
        return row

    def apart_from(self, checkpoint: Mapping[str, Any], access: TrainingAccess, ranks: Ranks) -> dict[str, Any]:
        """Those that differ from the checkpoint's, so that nothing is stored twice."""
        self.weights.complete(access.model, access.frozen, "the save of a row")
        return {
            "epoch": self.epoch,
            "step": self.step,
            "model": _differing(self.weights.model, checkpoint["model"], ranks),
            "averaged": _differing(self.averaged, checkpoint["averaged"], ranks),
        }


def _differing(kept: Mapping[str, Any], now: Mapping[str, Any], ranks: Ranks) -> dict[str, Any]:
    names = [name for name, value in kept.items() if name not in now or not _is_same(value, now[name])]
    on_any_rank = set().union(*ranks.gather(names))
    return {name: value for name, value in kept.items() if name in on_any_rank}


def _is_same(first: Any, second: Any) -> bool:
    first, second = local([first, second])
    if hasattr(first, "equal") and not first.is_sparse:
        return bool(first.equal(second.to(first.device)))
    return trees.fingerprint(first) == trees.fingerprint(second)
