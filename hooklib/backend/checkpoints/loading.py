"""`load_weights`: the weights alone, from a checkpoint of ours or of a host."""

from __future__ import annotations

import os
from typing import Any

from hooklib.backend import stores
from hooklib.backend.checkpoints import files, hosts
from hooklib.backend.checkpoints.folder import locate
from hooklib.backend.ranks import Ranks
from hooklib.backend.stores import Location
from hooklib.core.errors import CheckpointError, warn


def load_weights(path: str | os.PathLike[str], *, tag: str | None = None, averaged: bool = False) -> dict[str, Any]:
    """Just the weights of a checkpoint, for `model.load_state_dict`.

    Args:
        path: A checkpoint, or a folder, of which the newest good one is taken. It may be a URL, and also one checkpoint
            that Lightning, Transformers or Ignite has written.
        tag: In a folder, look only at the checkpoints with this tag. For that of a `SaveBest`, it gives the
            weights that earned the best value: the average, if that was scored.
        averaged: Whether to give the average of `EMA` or `SWA` in place of the live weights.

    >>> model = torch.nn.Linear(2, 1)
    >>> hl.attach([], model=model, checkpoint_dir="run").close()
    >>> model.load_state_dict(load_weights("run"))
    <All keys matched successfully>
    """
    state, was_averaged = _chosen(stores.location("load_weights' path", path), tag)
    averaged = averaged or was_averaged
    if averaged and state["averaged"]:
        return {**state.get("model", {}), **state["averaged"]}
    if "model" not in state:
        raise CheckpointError(
            f"{path} does not hold weights that hooklib can read. If its run had no model, pass model= to attach. "
            "If it has only PEFT's own adapter file, open that with PeftModel.from_pretrained."
        )
    if averaged:
        raise CheckpointError(f"{path} does not hold an average: no EMA or SWA had started, or its state was left out.")
    return dict(state["model"])


@stores.downloading()
def _chosen(given: Location, tag: str | None) -> tuple[dict[str, Any], bool]:
    """Also whether it is one of a best value, which the average earned."""
    newest = hosts.newest_tagged(given, tag) if tag else None
    state = _read(newest or given, tag)
    if tag and given.is_dir() and (ranked := state.get("best_saves", {}).get(tag)):
        return _best_of(given, ranked["kept"])
    return state, False


def _read(path: Location, tag: str | None = None) -> dict[str, Any]:
    return hosts.read(path) or files.read(locate(path, tag), None, Ranks(), only=("model", "averaged", "best_saves"))


def _best_of(folder: Location, kept: list[list[Any]]) -> tuple[dict[str, Any], bool]:
    for _, name, was_averaged in kept:
        try:
            return _read(hosts.place_of(folder, name)), was_averaged
        except CheckpointError as error:
            if isinstance(error, stores.StoreError):
                raise
            warn(f"{error} The next best is taken.")
    raise CheckpointError(f"None of the best checkpoints in {folder} can be read. Restore one from a backup.")
