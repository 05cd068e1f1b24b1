"""Writing one checkpoint so that it is whole or absent, and reading one so that damage shows."""

from __future__ import annotations

import errno
import os
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from hooklib.backend import trees
from hooklib.backend.checkpoints import format, packing, shards
from hooklib.backend.checkpoints.format import DamagedError
from hooklib.backend.ranks import Ranks
from hooklib.backend.weights import identity_of
from hooklib.core.errors import CheckpointError

INDEX = "state.pt"  # in the folder of a sharded checkpoint: all but the shards
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EPERM, errno.EACCES)


def write(path: Path, state: dict[str, Any], ranks: Ranks) -> None:
    """Write to a temporary name, flush to disk, then rename. Every rank calls this."""
    temporary = path.with_name(f".{path.name}.tmp")
    sharded = path.suffix == shards.SUFFIX

    def finish() -> None:
        _save(state, temporary / INDEX if sharded else temporary)
        if sharded:
            _flush_folder(temporary)
        os.replace(temporary, path)
        _flush_folder(path.parent)

    try:
        if sharded:
            state = shards.write(temporary, state, ranks)
        ranks.on_first(finish)
    except BaseException as error:
        if ranks.rank == 0:
            with suppress(OSError):  # which has the same cause as the error in hand
                delete(temporary)
        if not isinstance(error, Exception):
            raise
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(
            f"Could not write {path}: {cause}. Earlier checkpoints are untouched. "
            "Make room, or choose another checkpoint_dir."
        ) from error


def peek(path: Path) -> dict[str, Any]:
    """The checkpoint without its shards, and without reading its tensors."""
    try:
        state: dict[str, Any] = torch.load(_index(path), map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise DamagedError(f"{path} is damaged ({type(error).__name__}).") from error
    format.check(state, str(path))
    return state


def verify(path: Path) -> None:
    """Raise `DamagedError` unless every checksum holds."""
    if not path.exists():
        raise CheckpointError(f"There is no checkpoint at {path}.")
    try:
        with zipfile.ZipFile(_index(path)) as archive:
            intact = archive.testzip() is None
    except PermissionError as error:
        raise CheckpointError(f"Could not read {path}: {error}.") from error
    except Exception as error:
        raise DamagedError(f"{path} is damaged: it is cut off, or is no checkpoint.") from error
    if not intact or not shards.intact(path, peek(path)):
        raise DamagedError(f"{path} is damaged: a checksum does not match.")


def read(path: Path, model: Any, ranks: Ranks, only: tuple[str, ...] | None = None) -> dict[str, Any]:
    """A verified checkpoint, with its shards laid out as `model`'s parameters are."""
    state = peek(path)
    state = {key: value for key, value in state.items() if only is None or key in only}
    state = _off_the_file(state)
    return shards.read(path, state, model, ranks) if path.is_dir() else state


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _off_the_file(state: dict[str, Any]) -> dict[str, Any]:
    """What is stored once is copied once."""
    tensors = {identity_of(leaf): leaf for leaf in trees.tree_leaves(state) if isinstance(leaf, torch.Tensor)}
    copies = {key: tensor.clone() for key, tensor in tensors.items()}
    copied = trees.tree_map(lambda leaf: copies[identity_of(leaf)] if isinstance(leaf, torch.Tensor) else leaf, state)
    result: dict[str, Any] = packing.unpacked(copied)
    return result


def _index(path: Path) -> Path:
    return path / INDEX if path.is_dir() else path


def _save(state: dict[str, Any], path: Path) -> None:
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with open(path, "wb") as file:
            torch.save(state, file)
            file.flush()
            _flush(file.fileno())
    finally:
        torch.serialization.set_crc32_options(checksums)


def _flush_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _flush(descriptor)
        finally:
            os.close(descriptor)


def _flush(descriptor: int) -> None:
    """To the disk, on the file systems that can. Some network and FUSE mounts cannot."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
