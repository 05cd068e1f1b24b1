"""The parts of a loader that hold state, and going over data without moving them."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from hooklib.backend import randomness, trees
from hooklib.backend.wrappers import is_a


def parts_of(data: Any) -> list[Any]:
    """The loader, its samplers and its dataset."""
    parts = [data, *(getattr(data, name, None) for name in ("source", "sampler", "batch_sampler"))]
    parts += [getattr(part, name, None) for part in parts for name in ("sampler", "dataset")]
    return _distinct(part for part in parts if part is not None)


def all_parts_of(data: Any) -> list[Any]:
    """The same, with the datasets and loaders that those wrap, at any depth."""
    parts = {id(part): part for part in parts_of(data)}
    waiting = list(parts.values())
    while waiting:
        attributes = _attributes(waiting.pop(0))
        inside = [attributes.get(name) for name in ("dataset", "sampler", "batch_sampler", "source", "transform")]
        inside += [value for value in attributes.values() if isinstance(value, DataLoader)]
        inside += attributes["datasets"] if isinstance(attributes.get("datasets"), list | tuple) else []
        new = {id(part): part for part in inside if part is not None and id(part) not in parts}
        parts |= new
        waiting += new.values()
    return list(parts.values())


def generators_of(data: Any) -> list[Any]:
    """Their states are stored in this order, with those that format version 1 knew of first."""
    known = [part.generator for part in parts_of(data) if isinstance(getattr(part, "generator", None), torch.Generator)]
    held = [value for part in all_parts_of(data) for value in [*vars(type(part)).values(), *_attributes(part).values()]]
    return known + _distinct(value for value in held if randomness.is_generator(value) and value not in known)


def is_stateful(data: Any) -> bool:
    """Accelerate's loaders have the methods even where the loader inside them has not."""
    has_the_methods = hasattr(data, "state_dict") and hasattr(data, "load_state_dict")
    return has_the_methods and bool(_attributes(data).get("use_stateful_dataloader", True))


def reads_ahead(data: Any) -> bool:
    """Whether it has loaded the next batch by the time that it gives one, as Accelerate's loaders have."""
    return is_a(data, "DataLoaderStateMixin")


def epoch_counters(data: Any) -> dict[str, int]:
    """Accelerate's and Fabric's loaders count their epochs themselves, from 0 in each process."""
    name = "iteration" if reads_ahead(data) else "_num_iter_calls"
    return {name: _attributes(data)[name]} if name in _attributes(data) else {}


@contextmanager
def preserved_generators(data: Any) -> Iterator[None]:
    """And the count of epochs, from which a prepared loader seeds its sampler."""
    counters = epoch_counters(data)
    try:
        with randomness.preserved_states(generators_of(data)):
            yield
    finally:
        _attributes(data).update(counters)


@contextmanager
def side_pass(data: Any) -> Iterator[None]:
    """A context in which `data` can be gone over while an epoch is in the middle of it, and after which it goes on.

    The pass gets workers of its own, and the generators and counters of the loader and its parts are put back.
    """
    with ExitStack() as stack:
        stack.enter_context(preserved_generators(data))
        for part in all_parts_of(data):
            if hasattr(part, "__iter__") and hasattr(part, "__dict__"):
                stack.enter_context(_put_back(part))
        yield


@contextmanager
def _put_back(part: Any) -> Iterator[None]:
    is_loader = isinstance(part, DataLoader)
    state = copy.deepcopy(part.state_dict()) if is_stateful(part) and not is_loader else None
    attributes = dict(vars(part))
    contents = [(value, list(value)) for value in attributes.values() if type(value) in (list, deque)]
    if is_loader:
        vars(part).update(_iterator=None, _initial_iter_for_state_dict=False, next_iter_state=None)
    try:
        yield
    finally:
        vars(part).clear()
        vars(part).update(attributes)
        for container, items in contents:  # such as an order that is shuffled in place
            container.clear()
            container.extend(items)
        if state is not None and trees.fingerprint(state) != trees.fingerprint(part.state_dict()):
            part.load_state_dict(state)


def _attributes(part: Any) -> dict[str, Any]:
    return getattr(part, "__dict__", {})


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())
