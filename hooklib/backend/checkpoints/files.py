"""Writing one checkpoint so that it is whole or absent, and reading one so that damage shows."""

from __future__ import annotations

import copy
import io
import pickle
import weakref
import zipfile
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hooklib.backend import stores, trees
from hooklib.backend.checkpoints import shards, storable
from hooklib.backend.checkpoints.storable import DamagedError
from hooklib.backend.ranks import Ranks
from hooklib.backend.stores import Location, Url
from hooklib.backend.weights import identity_of
from hooklib.backend.wrappers import is_sharded, wait_for
from hooklib.core.errors import CheckpointError
from hooklib.core.text import writing

INDEX = "state.pt"  # in the folder of a sharded checkpoint: all but the shards
_LARGE_BUFFER = 2**20  # bytes
_ON_ALL_GPUS = 1  # cudaHostRegisterPortable


def write(path: Location, state: dict[str, Any], ranks: Ranks, as_a_trial: bool = False) -> None:
    """Write to a temporary name, flush to disk, then rename, or in a trial delete. Every rank calls this."""
    if isinstance(path, Url):
        ranks.on_first(lambda: _upload(path, state, as_a_trial))
        return
    temporary = path.with_name(f".{path.name}.tmp")
    sharded = path.suffix == shards.SUFFIX

    def finish() -> None:
        _save(state, temporary / INDEX if sharded else temporary)
        if as_a_trial:
            writing.delete(temporary)
        else:
            writing.put_in_place(temporary, path)

    try:
        if sharded:
            state = shards.write(temporary, state, ranks)
        ranks.on_first(finish)
    except BaseException as error:
        if ranks.rank == 0:
            with suppress(OSError):  # which has the same cause as the error in hand
                writing.delete(temporary)
        if not isinstance(error, Exception):
            raise
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(
            f"Could not write {path}: {cause}. Earlier checkpoints are untouched. "
            "Make room, or choose another checkpoint_dir."
        ) from error


def _upload(url: Url, state: dict[str, Any], as_a_trial: bool) -> None:
    with ExitStack() as stack:
        try:
            file = stack.enter_context(stores.scratch_folder()) / url.name
            _save(state, file)
        except (OSError, RuntimeError) as error:
            raise CheckpointError(
                f"Could not write the local copy for {url}: {error.__context__ or error}. "
                "Earlier checkpoints are untouched. Make room, or set TMPDIR to another place."
            ) from error
        target = url.with_name(f".{url.name}.tmp") if as_a_trial else url
        is_new = target.create_from(file)
    if as_a_trial:
        target.unlink()
    elif not is_new and not _is_ours(outline(url), state):
        raise CheckpointError(f"Another live run has written {url}. End one of them, or give each a folder of its own.")


def _is_ours(found: dict[str, Any], state: dict[str, Any]) -> bool:
    """An upload may have arrived although its answer did not."""
    return all(found[key] == state[key] for key in ("run_id", "seconds"))


def outline(path: Location) -> dict[str, Any]:
    """The plain values in the checkpoint. From a store, its tensors are not downloaded."""
    if isinstance(path, Url):
        with suppress(CheckpointError), path.reading_parts() as file, zipfile.ZipFile(file) as archive:
            (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            state: dict[str, Any] = _PlainValues(io.BytesIO(archive.read(member))).load()
            storable.check_format(state, path)
            return state
    with stores.downloading():  # only the whole file can tell damage from a store that is out of reach
        return peek(path)


class _PlainValues(pickle.Unpickler):
    """It runs none of the file's code: whatever that names is a `_Blank`."""

    def find_class(self, module: str, name: str) -> Any:
        return _Blank

    def persistent_load(self, key: Any) -> None:
        return None


class _Blank(dict[Any, Any]):
    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def peek(path: Location) -> dict[str, Any]:
    """The checkpoint without its shards, and without reading its tensors."""
    index = _index(path)
    try:
        state: dict[str, Any] = torch.load(index, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise DamagedError(f"{path} is damaged ({type(error).__name__}).") from error
    storable.check_format(state, str(path))
    return state


def verify(path: Location) -> None:
    """Raise `DamagedError` unless every checksum holds."""
    if not path.exists():
        raise CheckpointError(f"There is no checkpoint at {path}.")
    index = _index(path)
    try:
        with zipfile.ZipFile(index) as archive:
            intact = archive.testzip() is None
    except PermissionError as error:
        raise CheckpointError(f"Could not read {path}: {error}.") from error
    except Exception as error:
        raise DamagedError(f"{path} is damaged: it is cut off, or is no checkpoint.") from error
    if not intact or not shards.intact(index.parent, peek(path)):
        raise DamagedError(f"{path} is damaged: a checksum does not match.")


def read(path: Location, model: Any, ranks: Ranks, only: tuple[str, ...] | None = None) -> dict[str, Any]:
    """A verified checkpoint, with its shards laid out as `model`'s parameters are."""
    state = peek(path)
    state = {key: value for key, value in state.items() if only is None or key in only}
    state = off_the_file(state)
    return shards.read(path, state, model, ranks) if isinstance(path, Path) and path.is_dir() else state


def off_the_file(state: dict[str, Any]) -> dict[str, Any]:
    """A copy in memory, which no later change to the file can reach. What is stored once is copied once."""
    tensors = {identity_of(leaf): leaf for leaf in trees.tree_leaves(state) if isinstance(leaf, torch.Tensor)}
    copies = {key: tensor.clone() for key, tensor in tensors.items()}
    copied = trees.tree_map(lambda leaf: copies[identity_of(leaf)] if isinstance(leaf, torch.Tensor) else leaf, state)
    result: dict[str, Any] = storable.unpacked(copied)
    return result


def _index(path: Location) -> Path:
    if isinstance(path, Path):
        return path / INDEX if path.is_dir() else path
    if path.suffix == shards.SUFFIX:
        raise CheckpointError(f"{path} is sharded, and cannot be read from a store. Copy it to a disk first.")
    return stores.local(path)


def _save(state: dict[str, Any], path: Path) -> None:
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with open(path, "wb") as file:
            torch.save(state, file)
            writing.flush(file)
    finally:
        torch.serialization.set_crc32_options(checksums)


class HostBuffers:
    """Copies a state to the host, so that training can go on while it is written.

    The buffers are kept from one state to the next, since fresh memory costs several times the copy.
    """

    def __init__(self) -> None:
        self._buffers: dict[Any, list[Tensor]] = defaultdict(list)

    def copy(self, state: Any) -> Any:
        """It is good until the next call."""
        spare = self._buffers
        self._buffers = defaultdict(list)
        copies: dict[Any, Any] = {}
        devices = set()

        def staged(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf if isinstance(leaf, str | int | float | None) else copy.deepcopy(leaf)
            if (key := identity_of(leaf)) not in copies:
                devices.add(leaf.device)
                copies[key] = self._on_host(leaf.detach(), spare)
            return copies[key]

        result = trees.tree_map(staged, state)
        for device in devices:
            wait_for(device)
        return result

    def _on_host(self, tensor: Any, spare: dict[Any, list[Tensor]]) -> Any:
        if is_sharded(tensor):
            return type(tensor)(self._on_host(tensor.to_local(), spare), tensor._spec, requires_grad=False)
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            return tensor if tensor.is_meta else tensor.to("cpu", copy=True)
        kind = (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cuda)
        buffer = spare[kind].pop() if spare[kind] else _buffer_for(tensor)
        self._buffers[kind].append(buffer)
        return buffer.copy_(tensor, non_blocking=tensor.is_cuda)


def _buffer_for(tensor: Tensor) -> Tensor:
    """torch rounds pinned memory up to a power of two. So a large buffer is ordinary memory, which is then pinned."""
    is_large = tensor.nbytes >= _LARGE_BUFFER
    buffer = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda and not is_large)
    if tensor.is_cuda and is_large:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, _ON_ALL_GPUS))
        weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
    return buffer
