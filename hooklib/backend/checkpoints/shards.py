"""Sharded tensors go through `torch.distributed.checkpoint`, and leave a note in their place."""

from __future__ import annotations

import hashlib
import inspect
import warnings
from pathlib import Path
from typing import Any

import torch

from hooklib.backend import trees
from hooklib.backend.ranks import Ranks
from hooklib.backend.wrappers import is_module, is_sharded
from hooklib.core.errors import CheckpointError

SUFFIX = ".dcp"
_NOTE = "hooklib.shard:"


def any_in(state: Any) -> bool:
    return any(is_sharded(leaf) for leaf in trees.tree_leaves(state))


def write(folder: Path, state: dict[str, Any], ranks: Ranks) -> dict[str, Any]:
    """Write the sharded tensors, and return the rest with the files' checksums."""
    import torch.distributed.checkpoint as dcp

    tensors: dict[str, Any] = {}
    keys: dict[int, str] = {}

    def take(leaf: Any) -> Any:
        if not is_sharded(leaf):
            return leaf
        key = keys.setdefault(id(leaf), str(len(keys)))
        tensors[key] = leaf
        return _NOTE + key

    rest: dict[str, Any] = trees.tree_map(take, state)
    try:  # copying ahead in a new thread would open a context on GPU 0
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # type: ignore[attr-defined]
        dcp.save(tensors, storage_writer=writer, process_group=ranks.group)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise OSError(str(next(iter(error.failures.values()))[0])) from error

    def own_checksums() -> dict[str, str]:
        return {file.name: _checksum(file) for file in sorted(folder.iterdir())[ranks.rank :: ranks.size]}

    return rest | {"shards": {name: sum for sums in ranks.on_each(own_checksums) for name, sum in sums.items()}}


def intact(folder: Path, state: dict[str, Any]) -> bool:
    files = [(folder / name, expected) for name, expected in state.get("shards", {}).items()]
    return all(file.is_file() and _checksum(file) == expected for file, expected in files)


def read(folder: Path, state: dict[str, Any], model: Any, ranks: Ranks) -> dict[str, Any]:
    """Fill in the notes: sharded like a parameter of the same shape if there is one, and else whole."""
    import torch.distributed.checkpoint as dcp

    stored: Any = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata  # type: ignore[attr-defined]
    layouts = {p.shape: p for p in model.parameters() if is_sharded(p)} if is_module(model) else {}
    tensors: dict[str, Any] = {}

    def make_room(leaf: Any) -> Any:
        if not (isinstance(leaf, str) and leaf.startswith(_NOTE)):
            return leaf
        entry = stored[key := leaf.removeprefix(_NOTE)]
        like = layouts.get(entry.size)
        dtype = entry.properties.dtype
        empty = torch.empty(entry.size, dtype=dtype) if like is None else torch.empty_like(like, dtype=dtype)
        return tensors.setdefault(key, empty)

    filled: dict[str, Any] = trees.tree_map(make_room, state)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it runs in one process
        dcp.load(tensors, checkpoint_id=folder, **_readers(dcp.load, ranks))  # type: ignore[attr-defined]
    return filled


def _readers(load: Any, ranks: Ranks) -> dict[str, Any]:
    """The argument that tells `load` who takes part. Without a process group, it reads alone by itself."""
    if ranks.size > 1:
        return {"process_group": ranks.group}
    if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
        return {}
    if "no_dist" not in inspect.signature(load).parameters:
        raise CheckpointError(
            f"torch {torch.__version__} cannot read a sharded checkpoint on one rank of a running job. "
            "Read it in a process of its own, or upgrade torch to 2.7 or later."
        )
    return {"no_dist": True}


def _checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
