"""The weights of a row that has asked for a save, kept until the loop is at a point where it can be written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attrs import define

from hooklib.backend import trees
from hooklib.backend.frozen import lost_weights
from hooklib.backend.optimizers import evaluation_weights
from hooklib.backend.ranks import Ranks
from hooklib.backend.run_weights import WeightsCopy
from hooklib.backend.weights import copy_of, identity_of
from hooklib.backend.wrappers import local
from hooklib.core.access import TrainingAccess


@define
class RowWeights:
    epoch: int
    step: int
    weights: WeightsCopy
    averaged: dict[str, Any]

    @classmethod
    def take(cls, access: TrainingAccess, epoch: int, step: int, as_validated: bool = False) -> RowWeights:
        weights = access.scored.validated_copy() if as_validated else None
        if weights is None:
            with evaluation_weights(access.optimizers):
                weights = access.weights.take(access.scored.hidden)
        copies = {id(tensor): copy_of(tensor) for tensor in access.averaged_weights.values()}
        return cls(epoch, step, weights, {name: copies[id(tensor)] for name, tensor in access.averaged_weights.items()})

    @classmethod
    def load(cls, access: TrainingAccess, saved: Mapping[str, Any]) -> RowWeights:
        """What `apart_from` gave, once the run has been given that checkpoint."""
        row = cls.take(access, saved["epoch"], saved["step"])
        row.weights.model.update(saved["model"])
        row.weights.modules.update(saved["modules"])
        row.weights.outside = {**row.weights.outside, **saved["outside"]}
        row.averaged.update(saved["averaged"])
        return row

    def apart_from(self, checkpoint: Mapping[str, Any], access: TrainingAccess, ranks: Ranks) -> dict[str, Any]:
        """Those that differ from the checkpoint's, so that nothing is stored twice."""
        if lost := access.weights.complete(self.weights):
            raise lost_weights("a row's weights", lost)
        others = access.weights.others()
        return {
            "epoch": self.epoch,
            "step": self.step,
            "model": _differing(self.weights.model, checkpoint["model"], ranks),
            "modules": _differing(self.weights.modules, others.modules, ranks),
            "outside": _differing(self.weights.outside, others.outside, ranks),
            "averaged": _differing(self.averaged, checkpoint["averaged"], ranks),
        }

    def put_into(self, checkpoint: dict[str, Any], access: TrainingAccess, ranks: Ranks, with_average: bool) -> None:
        """In place of the live weights, which are kept beside them for a resume."""
        own = self.apart_from(checkpoint, access, ranks)
        live = checkpoint["model"]
        checkpoint["live_weights"] = {name: live[name] for name in own["model"] if name in live}
        checkpoint["model"] = live | {name: own["model"][name] for name in checkpoint["live_weights"]}
        if with_average:
            checkpoint["averaged"] = checkpoint["averaged"] | own["averaged"]
        others = access.weights.others().others()
        moved = {part: {key: now[key] for key in own[part] if key in now} for part, now in others.items()}
        earlier = {identity_of(value): own[part][key] for part in moved for key, value in moved[part].items()}
        if earlier:
            checkpoint["live_others"] = trees.tree_map(copy_of, moved)
            for key in ("state", "outside"):
                checkpoint[key] = trees.tree_map(lambda leaf: earlier.get(identity_of(leaf), leaf), checkpoint[key])


def _differing(kept: Mapping[Any, Any], now: Mapping[Any, Any], ranks: Ranks) -> dict[Any, Any]:
    names = [name for name, value in kept.items() if name not in now or not _is_same(value, now[name])]
    on_any_rank = set().union(*ranks.gather(names))
    return {name: value for name, value in kept.items() if name in on_any_rank}


def _is_same(first: Any, second: Any) -> bool:
    first, second = local([first, second])
    if hasattr(first, "equal") and not first.is_sparse:
        return bool(first.equal(second.to(first.device)))
    return trees.fingerprint(first) == trees.fingerprint(second)
