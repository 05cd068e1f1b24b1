"""The training data, and the place in it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader

from hooklib.backend import randomness, trees
from hooklib.backend.ranks import Ranks
from hooklib.core.errors import warn
from hooklib.train.objective import weight_of
from hooklib.train.splitting import split

_END = object()


def check_data(name: str, data: Any) -> None:
    if not isinstance(data, Iterable) or isinstance(data, str | Mapping | torch.Tensor):
        raise TypeError(
            f"{name} must be an iterable of batches, not a {type(data).__name__}. "
            "Wrap a dataset in a DataLoader, and a single batch in a list."
        )


def no_batches(name: str) -> ValueError:
    return ValueError(
        f"{name} has no batch: it is empty, or is an iterator that has been used up. "
        "Pass something that can be gone over again, such as a DataLoader or a list."
    )


def length_of(data: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(data)
    return None


def _recognisable(batch: Any) -> str | None:
    """The batch's fingerprint, unless it may have been changed in place since it was read."""
    changed = any(getattr(leaf, "_version", 0) for _, leaf in trees.leaves(batch))
    return None if batch is None or changed else trees.fingerprint(batch)


class Feed:
    """To get back to a batch, it restores the random streams of the epoch's start and reads up to there."""

    def __init__(self, data: Any, ranks: Ranks, device: torch.device, place: Mapping[str, Any] | None) -> None:
        self.original, self._ranks, self._device = data, ranks, device
        self._seed: int = place["seed"] if place else ranks.on_first(lambda: torch.initial_seed() % 2**31)
        self.data: Any = split(data, ranks, self._seed)
        self.length, self.sizes_agree = length_of(self.data), True
        self.exhausted = False
        self.first: Any = None  # the epoch's first batch and its latest, by which a resume is checked
        self.last: Any = None
        self._start: dict[str, Any] | None = None
        self._place = place if place and "now" in place else None  # where to go on from
        if ranks.size > 1:
            self._agree_on_length()
        if self.length == 0:
            raise no_batches("The training data" if ranks.size == 1 else "One rank's share of the training data")

    def resume_between_epochs(self) -> None:
        """Bring the loader's own state to where a checkpoint had it."""
        if place := self._place:
            if self._is_stateful and place["loader"] is not None:
                with randomness.preserved(self._device):
                    self.data.load_state_dict(place["loader"])
                    self.data.state_dict()  # torchdata loads lazily, and draws a seed when it does
                    if isinstance(self.data, DataLoader) and not place["exhausted"]:
                        iter(self.data)  # the rest of an epoch that was ended early
            self._match_workers(place["now"])
            self._set_generators(place["now"])
        self._place = None

    def batches(self, epoch: int, done: int) -> Iterator[Any]:
        """The epoch's batches after the first `done`."""
        for part in self._parts():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch - 1)
        place = self._place
        if not done or not place or place["exhausted"]:
            self.resume_between_epochs()
            self.exhausted = bool(done and place)
            self._start = self._snapshot() | {"random": randomness.capture(self._device)}
            iterator = iter(()) if self.exhausted else iter(self.data)
        else:
            self._place, self._start = None, place["start"]
            with randomness.preserved(self._device):
                iterator = self._catch_up(place, done)
        if not done:
            iterator = itertools.chain(map(self._note_first, itertools.islice(iterator, 1)), iterator)
        if self._ranks.size == 1:
            return iterator
        return itertools.islice(iterator, max(self.length - done, 0)) if self.length else self._in_step(iterator)

    def state_dict(self) -> dict[str, Any]:
        if self._place:
            return dict(self._place)
        return {
            "seed": self._seed,
            "start": self._start,
            "now": self._snapshot(),
            "exhausted": self.exhausted,
            "batches": None if self.exhausted else [_recognisable(self.first), _recognisable(self.last)],
            "loader": self.data.state_dict() if self._is_stateful and self._start else None,
        }

    def _catch_up(self, place: Mapping[str, Any], done: int) -> Iterator[Any]:
        if place.get("goes_on"):  # the very iterator that was paused
            return self._iterate()
        if self._is_stateful and place["loader"] is not None:
            self.data.load_state_dict(place["loader"])
            return self._iterate()
        self._match_workers(place["start"])
        self._set_generators(place["start"])
        randomness.restore(place["start"]["random"], self._device)
        iterator = self._iterate()
        self.first = self.last = next(iterator, None)
        streams = trees.fingerprint(randomness.capture())
        for self.last in itertools.islice(iterator, done - 1):
            pass
        # Data that draws on the global streams found them moved by the model, so only its first batch recurs.
        recurring = {1: self.first} | ({done: self.last} if streams == trees.fingerprint(randomness.capture()) else {})
        for (number, batch), saved in zip(recurring.items(), place["batches"] or (), strict=False):
            if saved not in (None, trees.fingerprint(batch)):
                warn(
                    f"The resume is not exact: batch {number} of this epoch is not the one that was trained on. The "
                    "data has changed, or draws on randomness that is not saved. Use a loader with a state_dict."
                )
                break
        return iterator

    def _note_first(self, batch: Any) -> Any:
        self.first = batch
        return batch

    def _iterate(self) -> Iterator[Any]:
        data: Iterable[Any] = self.data
        return iter(data)

    def _in_step(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Without a length, the ranks find out batch by batch when the first of them has run out."""
        while True:
            batch = next(iterator, _END)
            if self._ranks.maximum(batch is _END)[0]:
                return
            yield batch

    def _agree_on_length(self) -> None:
        size = getattr(self.data, "batch_size", None)
        sizes = (
            {weight_of(batch, None, None) for batch in self.data[:-1]} if isinstance(self.data, Sequence) else {size}
        )
        lengths, all_sizes = zip(*self._ranks.gather((self.length, sizes)), strict=True)
        self.length = None if None in lengths else min(lengths)
        self.sizes_agree = self.length is not None and len(union := set().union(*all_sizes)) <= 1 and None not in union
        if self.length and max(lengths) > self.length and self.data is self.original and self._ranks.rank == 0:
            warn(f"The ranks have {list(lengths)} batches. Each epoch ends after {self.length}, on all of them.")

    @property
    def _is_stateful(self) -> bool:
        return hasattr(self.data, "state_dict") and hasattr(self.data, "load_state_dict")

    def _parts(self) -> list[Any]:
        """The loader, and those of its parts that may have an epoch or a generator."""
        parts = [self.data, *(getattr(self.data, name, None) for name in ("source", "sampler", "batch_sampler"))]
        parts += [getattr(part, name, None) for part in parts for name in ("sampler", "dataset")]
        return list({id(part): part for part in parts if part is not None}.values())

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in self._parts())
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _snapshot(self) -> dict[str, Any]:
        generators = [generator.get_state() for generator in self._generators()]
        return {"generators": generators, "workers_started": getattr(self.data, "_iterator", None) is not None}

    def _set_generators(self, snapshot: Mapping[str, Any]) -> None:
        for generator, state in zip(self._generators(), snapshot["generators"], strict=False):
            generator.set_state(state)

    def _match_workers(self, snapshot: Mapping[str, Any]) -> None:
        """Persistent workers draw their seed at their first epoch only, so they must be as old as they were."""
        if not getattr(self.data, "persistent_workers", False) or self._is_stateful:
            return
        if not snapshot["workers_started"]:
            self.data._iterator = None
        elif self.data._iterator is None:
            with randomness.preserved(self._device):
                iter(self.data)
            warn(
                "Persistent workers' random streams are not saved. The order of the data is resumed exactly, "
                "but any random augmentation in them is not. Turn persistent_workers off for an exact resume."
            )
