"""Walking nested containers of tensors."""

from __future__ import annotations

import copy
import ctypes
import dataclasses
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import attrs

Path = tuple[Any, ...]
IsLeaf = Callable[[Any], bool] | None


def tree_leaves(tree: Any) -> list[Any]:
    """All that is in `tree`, at any depth of mappings, lists, tuples and dataclasses."""
    return [leaf for _, leaf in with_paths(tree)]


def with_paths(
    tree: Any, is_leaf: IsLeaf = None, path: Path = (), above: tuple[int, ...] = ()
) -> Iterator[tuple[Path, Any]]:
    """`above` has the ids of the containers around `tree`, since a record may point back to one."""
    children = None if id(tree) in above or (is_leaf and is_leaf(tree)) else _children(tree)
    if children is None:
        yield path, tree
        return
    for key, child in children.items():
        yield from with_paths(child, is_leaf, (*path, key), (*above, id(tree)))


def tree_map(function: Callable[[Any], Any], tree: Any, *, is_leaf: IsLeaf = None) -> Any:
    """The containers of `tree`, with their types, around `function` of each leaf.

    A container for which `is_leaf` holds goes to the function whole.
    """
    return _mapped(function, tree, is_leaf, ())


def is_record(value: Any) -> bool:
    """Whether it is an object that only holds values by name."""
    kind = type(value)
    return kind is SimpleNamespace or dataclasses.is_dataclass(kind) or attrs.has(kind)


def fingerprint(tree: Any, is_leaf: IsLeaf = None) -> str:
    """A digest of the tensors, arrays, numbers and texts in `tree`. Shards count by their shape alone."""
    digest = hashlib.sha256()
    torch = sys.modules.get("torch")
    for path, leaf in with_paths(tree, is_leaf):
        if torch and isinstance(leaf, torch.Tensor):
            digest.update(repr((path, leaf.shape)).encode())
            if type(leaf).__name__ != "DTensor" and leaf.layout == torch.strided and not leaf.is_nested:
                raw = leaf.detach().cpu().resolve_conj().resolve_neg().contiguous()
                digest.update((ctypes.c_char * raw.nbytes).from_address(raw.data_ptr()))
        elif hasattr(leaf, "tobytes"):
            digest.update(leaf.tobytes())
        else:
            plain = isinstance(leaf, str | bytes | int | float | None)
            digest.update(repr((path, leaf if plain else type(leaf).__name__)).encode())
    return digest.hexdigest()


def _children(tree: Any) -> Mapping[Any, Any] | None:
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return tree
    if not is_record(tree):
        return None
    declared = [
        *getattr(tree, "__dataclass_fields__", ()),
        *(attribute.name for attribute in getattr(tree, "__attrs_attrs__", ())),
    ]
    return {name: getattr(tree, name) for name in [*declared, *getattr(tree, "__dict__", ())] if hasattr(tree, name)}


def _mapped(function: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf, above: tuple[int, ...]) -> Any:
    children = None if id(tree) in above or (is_leaf and is_leaf(tree)) else _children(tree)
    if children is None:
        return function(tree)
    mapped = {key: _mapped(function, child, is_leaf, (*above, id(tree))) for key, child in children.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(*mapped.values()) if hasattr(tree, "_fields") else type(tree)(mapped.values())
    if isinstance(tree, Mapping) and not isinstance(tree, MutableMapping):
        return mapped
    result = copy.copy(tree)
    for key, value in mapped.items():
        if isinstance(result, MutableMapping):
            result[key] = value
        elif value is not children[key]:
            object.__setattr__(result, key, value)  # it may be frozen
    return result
