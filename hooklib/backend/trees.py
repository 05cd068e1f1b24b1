"""Walking nested containers of tensors."""

from __future__ import annotations

import copy
import ctypes
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

Path = tuple[Any, ...]


def tree_leaves(tree: Any) -> list[Any]:
    """All that is in `tree`, at any depth of mappings, lists and tuples."""
    return [leaf for _, leaf in _with_paths(tree)]


def _with_paths(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from _with_paths(value, (*path, key))
    elif isinstance(tree, list | tuple):
        for index, value in enumerate(tree):
            yield from _with_paths(value, (*path, index))
    else:
        yield path, tree


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """The containers of `tree`, with their types, around `function` of each leaf."""
    if isinstance(tree, MutableMapping):
        result = copy.copy(tree)
        for key, value in tree.items():
            result[key] = tree_map(function, value)
        return result
    if isinstance(tree, Mapping):
        return {key: tree_map(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [tree_map(function, value) for value in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def fingerprint(tree: Any) -> str:
    """A digest of the tensors, arrays, numbers and texts in `tree`. Shards count by their shape alone."""
    digest = hashlib.sha256()
    torch = sys.modules.get("torch")
    for path, leaf in _with_paths(tree):
        if torch and isinstance(leaf, torch.Tensor):
            digest.update(repr((path, leaf.shape)).encode())
            if type(leaf).__name__ != "DTensor" and leaf.layout == torch.strided and not leaf.is_nested:
                raw = leaf.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
                digest.update(ctypes.string_at(raw.data_ptr(), raw.nbytes))
        elif hasattr(leaf, "tobytes"):
            digest.update(leaf.tobytes())
        else:
            plain = isinstance(leaf, str | bytes | int | float | None)
            digest.update(repr((path, leaf if plain else type(leaf).__name__)).encode())
    return digest.hexdigest()
