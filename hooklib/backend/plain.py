"""A loop's own objects as plain data, and back into the very objects that the loop still uses."""

from __future__ import annotations

import functools
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any

from hooklib.backend import randomness, trees
from hooklib.backend.trees import Path
from hooklib.backend.wrappers import is_module

_KIND = "hooklib.kind"
_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_LEFT_OUT = "hooklib.left_out"  # stands for a frozen weight
_SMALL = 4096  # bytes. Such an array is stored as bytes, since torch.save is slow with many tensors.


def has_state_dict(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def can_be_restored_in_place(value: Any) -> bool:
    is_container = isinstance(value, MutableMapping | list | deque | set)
    return is_container or _is_tensor(value) or _is_array(value) or is_an_object(value)


def is_an_object(value: Any) -> bool:
    """Whether only its state is stored, so that it must be there to be loaded into."""
    return has_state_dict(value) or randomness.is_generator(value)


def parts(value: Any, path: Path = (), most: float = float("inf")) -> Iterator[tuple[Path, Any]]:
    """`value` and all in its dicts, lists and tuples. Those with more than `most` items are not looked into."""
    yield path, value
    if isinstance(value, Mapping | list | tuple) and not has_state_dict(value) and len(value) <= most:
        is_mapping = isinstance(value, Mapping)
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if is_mapping or type(item) not in _SCALARS:
                yield from parts(item, (*path, key), most)


def is_data(value: Any) -> bool:
    """Whether `rebuilt(dumped(value))` gives the like of it."""
    if type(value) in (dict, list) or isinstance(value, tuple):
        return all(map(is_data, value.values() if isinstance(value, dict) else value))
    return type(value) in _SCALARS or _is_tensor(value) or _is_array(value)


def dumped(value: Any) -> Any:
    """Plain data, which shares the memory of large tensors and arrays. What is unknown is left as it is."""
    if type(value) in _SCALARS:
        return value
    if is_module(value):
        return value.state_dict()
    if has_state_dict(value):
        return dumped(value.state_dict())
    if randomness.is_generator(value):
        return randomness.state_of(value)
    if _is_tensor(value):
        return value.detach() if value.is_cpu else _marked("tensor", value=value.detach(), device=str(value.device))
    if _is_array(value) or _is_numpy_scalar(value):
        return _dumped_array(value)
    if isinstance(value, Mapping):
        return _dumped_mapping(value)
    if not isinstance(value, list | tuple | deque | set | frozenset):
        return value
    items = list(map(dumped, value))
    if isinstance(value, deque):
        return _marked("deque", items=items, maxlen=value.maxlen)
    if isinstance(value, set | frozenset):
        return _marked("set" if isinstance(value, set) else "frozenset", items=items)
    if hasattr(value, "_fields"):
        return _marked(
            "namedtuple",
            items=items,
            module=type(value).__module__,
            name=type(value).__name__,
            fields=list(value._fields),
        )
    return items if isinstance(value, list) else tuple(items)


def rebuilt(saved: Any) -> Any:
    """New objects, which share nothing with `saved`."""
    return restored(None, saved, (), ())


def without(saved: Any, identities: Collection[object]) -> Any:
    """What `dumped` gave, but for the weights of these identities, which a resume then leaves as they are."""
    from hooklib.backend.weights import identity_of

    if not identities:
        return saved
    return trees.tree_map(lambda leaf: _LEFT_OUT if identity_of(leaf) in identities else leaf, saved)


def restored(live: Any, saved: Any, path: Path, kept: Collection[Path]) -> Any:
    """What `dumped` was given. At the `kept` paths that is the `live` object itself, filled anew."""
    if is_module(live) and (left_out := [key for key, value in saved.items() if type(value) is str]):
        own = live.state_dict()
        saved = saved | {key: own[key] for key in left_out if saved[key] == _LEFT_OUT}
    if is_an_object(live):
        return _loaded(live, saved)
    kind = saved.get(_KIND) if isinstance(saved, dict) else None
    in_place = path in kept
    if kind == "tensor" or _is_tensor(saved):
        return _tensor(live, saved["value"] if kind else saved, saved["device"] if kind else "cpu", in_place)
    if kind in ("array", "scalar"):
        array = _array(saved)
        if in_place and _is_array(live):
            live[...] = array
            return live
        return array.copy() if kind == "array" else array[()]
    if kind == "defaultdict" or (isinstance(saved, dict) and kind is None):
        return _mapping(live, saved, path, kept)
    if kind is None and not isinstance(saved, list | tuple):
        return saved
    earlier = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
    items = [
        item if type(item) in _SCALARS else restored(earlier.get(index), item, (*path, index), kept)
        for index, item in enumerate(saved["items"] if kind else saved)
    ]
    if in_place and isinstance(live, list | deque | set):
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(items)
        return live
    return _collection(saved, kind, items)


def misfit(live: Any, saved: Any, path: Path) -> str | None:
    """Why the tensor or array `live` cannot take what `saved` has at `path`, if it cannot."""
    if not (_is_tensor(live) or _is_array(live)):
        return None
    for key in path:
        saved = (saved["items"] if isinstance(saved, dict) and _KIND in saved else saved)[key]
    if isinstance(saved, dict) and saved.get(_KIND) == "tensor":
        saved = saved["value"]
    shape = saved.get("shape") if isinstance(saved, dict) else getattr(saved, "shape", None)
    if shape is not None and tuple(shape) != tuple(live.shape):
        return f"has the shape {tuple(shape)}, not {tuple(live.shape)}"
    return None


def _marked(kind: str, **content: Any) -> dict[str, Any]:
    return {_KIND: kind, **content}


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_array(value: Any) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray) and not value.dtype.hasobject


def _is_numpy_scalar(value: Any) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].generic)


def _dumped_mapping(value: Mapping[Any, Any]) -> Any:
    items = {key: dumped(item) for key, item in value.items()}
    if isinstance(value, defaultdict):
        return _marked("defaultdict", items=items, factory=getattr(value.default_factory, "__name__", None))
    return type(value)(items) if type(value) in (OrderedDict, Counter) else items  # type: ignore[call-arg]


def _dumped_array(value: Any) -> dict[str, Any]:
    import numpy
    import torch

    raw = numpy.require(value, requirements=["C", "W"]).reshape(-1).view(numpy.uint8)
    data = raw.tobytes() if 0 < raw.size < _SMALL else torch.from_numpy(raw)
    dtype = numpy.lib.format.dtype_to_descr(value.dtype)
    return _marked("array" if _is_array(value) else "scalar", data=data, dtype=dtype, shape=list(value.shape))


def _array(saved: Mapping[str, Any]) -> Any:
    import numpy

    data = saved["data"] if isinstance(saved["data"], bytes) else saved["data"].cpu().numpy()
    return numpy.frombuffer(data, numpy.lib.format.descr_to_dtype(saved["dtype"])).reshape(saved["shape"])


def _loaded(live: Any, saved: Any) -> Any:
    if randomness.is_generator(live):
        randomness.set_state(live, saved)
        return live
    live.load_state_dict(saved if is_module(live) else rebuilt(saved))
    if hasattr(live, "__iter__") and not is_module(live):
        live.state_dict()  # torchdata loads lazily, and draws a seed when it does
    return live


def _tensor(live: Any, value: Any, device: str, in_place: bool) -> Any:
    if not _is_tensor(live):
        return value.to(device, copy=True)
    if in_place:
        live.detach().copy_(value)
        return live
    return value.to(live.device, copy=True)


def _mapping(live: Any, saved: Mapping[Any, Any], path: Path, kept: Collection[Path]) -> Any:
    """Keys that only the live mapping has are left to the caller."""
    earlier = live if isinstance(live, Mapping) else {}
    has_factory = isinstance(earlier, defaultdict) and earlier.default_factory is not None
    items = {
        key: restored(earlier[key] if has_factory else earlier.get(key), item, (*path, key), kept)
        for key, item in (saved["items"] if _KIND in saved else saved).items()
    }
    if path in kept and isinstance(live, MutableMapping):
        others = {key: item for key, item in live.items() if key not in items}
        live.clear()
        for key, item in (items | others).items():  # in the saved order
            live[key] = item
        return live
    if _KIND in saved:
        return defaultdict(getattr(live, "default_factory", _FACTORIES.get(saved["factory"])), items)
    return type(saved)(items)  # type: ignore[call-arg]


def _collection(saved: Any, kind: str | None, items: list[Any]) -> Any:
    if kind == "deque":
        return deque(items, saved["maxlen"])
    if kind == "namedtuple":
        return _namedtuple(saved["module"], saved["name"], tuple(saved["fields"]))._make(items)
    build: Any = {"set": set, "frozenset": frozenset, None: type(saved)}[kind]
    return build(items)


def _namedtuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The script's own class if it has one, and otherwise its like. A checkpoint never makes anything be imported."""
    found = getattr(sys.modules.get(module), name, None)
    is_it = isinstance(found, type) and issubclass(found, tuple) and getattr(found, "_fields", None) == fields
    return found if is_it else _like(name, fields)


@functools.cache
def _like(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields)
