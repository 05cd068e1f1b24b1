"""The weights and the average in a checkpoint of Lightning, Transformers or Ignite."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hooklib.backend.checkpoints import storable
from hooklib.backend.checkpoints.files import off_the_file
from hooklib.backend.stores import Location, StoreError, local
from hooklib.backend.wrappers import plain_name
from hooklib.core.errors import CheckpointError, require

Weights = dict[str, Any]
KEPT = "_kept"  # the folder of tagged ones in Transformers, which pushes nothing that starts with an underscore
OWN_STATE = "hooklib.pt"  # in such a one that has no optimizer.pt


def read(path: Location) -> dict[str, Weights] | None:
    """`model` and `averaged`, as hooklib's own checkpoint has them. None if this is no host's checkpoint."""
    if (path / "trainer_state.json").is_file():
        holders = [file for file in (path / OWN_STATE, path / "optimizer.pt") if file.is_file()]
        content = _loaded(holders[0]) if holders else {}
        return _parts(_transformers_weights(path) or _entry(content, "adapter"), content)
    if not path.is_file():
        return None
    try:
        content = _loaded(path)
    except CheckpointError as error:
        if path.suffix == ".ckpt" or isinstance(error, StoreError):
            raise
        return None  # it may be one of ours that is damaged
    if not isinstance(content, Mapping) or "format" in content:
        return None
    if "pytorch-lightning_version" in content:
        return _parts(content["state_dict"], content)
    if any(_states_in(content)):  # Ignite's holds objects under the names that the user gave them
        models = [part for part in content.values() if _holds_weights(part)]
        average = _average_in(content)
        return _parts(next((model for model in models if average.keys() <= model.keys()), {}), content)
    return None


def newest_tagged(folder: Location, tag: str) -> Location | None:
    """Of those that hooks have had a host write there."""
    paths = [path for place in (folder, folder / KEPT) if place.is_dir() for path in place.iterdir()]
    matches = [re.fullmatch(rf"{re.escape(tag)}(?:-epoch(\d+))?-step(\d+)(\.ckpt|\.pt)?", path.name) for path in paths]
    newest = max(filter(None, matches), key=lambda match: (int(match[2]), int(match[1] or 0)), default=None)
    return place_of(folder, newest[0]) if newest else None


def place_of(folder: Location, name: str) -> Location:
    return folder / KEPT / name if (folder / KEPT / name).exists() else folder / name


def _parts(weights: Mapping[str, Any], content: Any) -> dict[str, Weights]:
    model = {plain_name(name): value for name, value in weights.items()}
    for keys in _entry(content, "tied"):
        model |= {key: model[stored] for stored in model.keys() & set(keys) for key in keys if key not in model}
    model |= {name: value for name, value in _entry(content, "live_weights").items() if name in model}
    average = model if _entry(content, "is_the_average") else _average_in(content)
    parts = {"averaged": average, **{key: _entry(content, key) for key in ("best_saves", "history")}}
    copied: dict[str, Weights] = off_the_file(parts | ({"model": model} if model else {}))
    return copied


def _entry(content: Any, key: str) -> Weights:
    """That part of the hooks' state, which is empty if they have none."""
    return next((state[key] for state in _states_in(content) if key in state), {})


def _average_in(content: Any) -> Weights:
    for state in _states_in(content):
        if "averaged" in state:
            return dict(state["averaged"])
        for hook in state["hooks"].values():  # version 1 has it only in the state of `EMA` or `SWA`
            wrapped = hook.get("wrapped")
            if isinstance(wrapped, Mapping) and wrapped.keys() == {"count", "average"}:
                return dict(wrapped["average"])
    return {}


def _states_in(content: Any) -> Iterator[Mapping[str, Any]]:
    """The hooks' state, wherever the host has put it."""
    if isinstance(content, Mapping) and content.get("format") == storable.HEADER["format"]:
        yield content
    elif isinstance(content, Mapping | list):
        for part in content.values() if isinstance(content, Mapping) else content:
            yield from _states_in(part)


def _holds_weights(part: Any) -> bool:
    return isinstance(part, Mapping) and bool(part) and all(isinstance(value, torch.Tensor) for value in part.values())


def _transformers_weights(folder: Location) -> Weights:
    weights: Weights = {}
    for file in _files_like("model*.safetensors", folder):
        weights |= require("safetensors.torch", "safetensors", "A checkpoint of Transformers").load_file(local(file))
    for file in _files_like("pytorch_model*.bin", folder):
        weights |= _loaded(file)
    return weights


def _files_like(pattern: str, folder: Location) -> list[Location]:
    return [folder / name for name in sorted(fnmatch.filter([file.name for file in folder.iterdir()], pattern))]


def _loaded(path: Location) -> Any:
    file = local(path)
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise CheckpointError(
            f"{path} is damaged, or holds objects that cannot be loaded safely ({type(error).__name__}). "
            "If it has classes of your own, allow them with torch.serialization.add_safe_globals."
        ) from error
