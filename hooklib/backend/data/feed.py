"""The training data, and the place in it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from hooklib.backend import randomness, trees
from hooklib.backend.data import loaders
from hooklib.backend.data.batches import length_of, no_batches, size_of
from hooklib.backend.data.splitting import Splitter
from hooklib.backend.randomness import preserved_randomness
from hooklib.core.errors import warn

Place = Mapping[str, Any]
_END = object()


class Feed:
    """To get back to a batch, it restores the random streams of the epoch's start and reads up to there.

    Args:
        move: Copies a batch to the device, unless that is the CPU.
        is_signalled: Tells whether the process has had a signal, of which the loader's workers may have died.
        place: Where to go on from: what `state_dict` gave.
        sets_epoch: Whether to call `set_epoch` on the loader and its parts.
        shared: Generators that the data may draw on, and the loop too.
    """

    def __init__(
        self,
        data: Any,
        splitter: Splitter,
        device: torch.device,
        move: Callable[[Any], Any] | None,
        is_signalled: Callable[[], bool],
        place: Place | None,
        sets_epoch: bool = True,
        shared: Sequence[Any] = (),
    ) -> None:
        ranks = splitter.ranks
        self.original = data
        self._ranks = ranks
        self._device = device
        self._move = move
        self._is_signalled = is_signalled
        self._seed: int = place["seed"] if place else ranks.on_first(lambda: torch.initial_seed() % 2**31)
        self.data: Any = splitter.share_of(data, self._seed)
        self._sets_epoch = sets_epoch
        self._shared = shared
        self._reads_ahead = loaders.reads_ahead(self.data)
        self._before_latest: dict[str, Any] | None = None  # for such a loader: the streams before it gave that batch
        self._caught_up: Iterator[Any] | None = None
        self.sizes_agree = True  # between the ranks, but for the last batch
        self.has_failed = False  # whether the data has raised, in place of giving the next batch
        self._has_strayed = False  # whether the run is no longer where the batches so far would have brought it
        self._exhausted = False
        self._first: Any = None  # the epoch's first batch and its latest, by which a resume is checked
        self._latest: Any = None
        self._start: dict[str, Any] | None = None  # the streams at the epoch's start
        self._place = place if place and "now" in place else None
        self.measure()

    def measure(self) -> None:
        """Take the data's length, which may change from one epoch to the next."""
        self.length = self._own_length = length_of(self.data)
        if self._ranks.size > 1:
            self._agree_on_length()
        if self.length == 0:
            raise no_batches("The training data" if self._ranks.size == 1 else "One rank's share of the training data")

    def wake(self, epoch: int) -> None:
        """Bring the loader to where it was left, for a validation or a side pass that comes before the next batch."""
        if self._place:
            self._set_epoch(max(epoch, 1))
            self._set_generators(self._place["now"])

    def is_used_up(self, done: int) -> bool:
        """Whether the epoch that a resume goes on with is known to have no more than `done` batches."""
        return done == self.length or bool(done and self._place and self._place["exhausted"])

    def catch_up(self, epoch: int, done: int) -> None:
        """If a resume goes on inside an epoch, pass over its first `done` batches now. The global streams stay."""
        place = self._place
        if done and place and not place["exhausted"]:
            self._set_epoch(epoch)
            if place.get("strayed"):
                _warn_inexact("the loader's workers died of a signal in the middle of an update")
            self._start = place["start"]
            self._before_latest = place.get("before_latest")
            with preserved_randomness(self._device):
                self._caught_up = self._after(place, done)
            self._place = None

    def rest_of_epoch(self, epoch: int, done: int) -> Iterator[tuple[Any, bool]]:
        """Each batch after the first `done`, on the device, and whether it is known to be the last."""
        move = self._move
        number = done
        try:
            for number, batch in enumerate(self._batches(epoch, done), start=done + 1):
                moved = move(batch) if move else batch
                if number == 1:
                    self._first = batch
                self._latest = batch
                yield moved, number == self.length
        except (Exception, KeyboardInterrupt):
            self.has_failed = True
            raise
        self._exhausted = True
        if not number:
            raise no_batches("The training data")

    def mark_as_inexact(self) -> None:
        self._has_strayed = True
        self._first = self._latest = None

    def state_dict(self) -> dict[str, Any]:
        if self._place:
            return dict(self._place)
        return {
            "seed": self._seed,
            "start": self._start,
            "now": self._snapshot(),
            "exhausted": self._exhausted,
            "batches": None if self._exhausted else [_recognisable(self._first), _recognisable(self._latest)],
            "loader": self.data.state_dict() if self._is_stateful and self._start else None,
            "failed": self.has_failed,
            "strayed": self._has_strayed,
            "before_latest": self._before_latest,
        }

    def _batches(self, epoch: int, done: int) -> Iterator[Any]:
        self.catch_up(epoch, done)
        place = self._place
        caught_up = self._caught_up
        self._caught_up = None
        if done and caught_up is not None:  # a hook may have ended the resumed epoch before it was read
            iterator = caught_up
        else:
            self._set_epoch(epoch)
            if place and place.get("strayed"):
                _warn_inexact("the loader's workers died of a signal in the middle of an update")
            if place and place.get("failed"):  # at the first batch
                self._rewind(place["start"])
            elif place:
                self._resume_between_epochs(place)
            self._place = None
            if place and loaders.epoch_counters(self.data):
                self._set_epoch(epoch)  # again, over the count that has just been restored
            self._exhausted = bool(done and place)
            self._start = self._streams()
            iterator = iter(() if self._exhausted else self.data)
        if self._reads_ahead:
            iterator = self._keeping_the_streams(iterator)
        if self._ranks.size == 1:
            return iterator
        iterator = self._until_all_stop(iterator)
        if self._reads_ahead and self.length and self.length == self._own_length:
            return iterator  # it counts its epoch only once it is exhausted
        if self.length:
            return itertools.islice(iterator, max(self.length - done, 0))
        return self._in_step(iterator)

    def _set_epoch(self, epoch: int) -> None:
        for part in loaders.parts_of(self.data) if self._sets_epoch else ():
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch - 1)

    def _rewind(self, start: Mapping[str, Any]) -> None:
        self._match_workers(start)
        self._set_streams(start)

    def _resume_between_epochs(self, place: Place) -> None:
        """Bring the loader's own state to where a checkpoint had it."""
        if self._is_stateful and place["loader"] is not None:
            with preserved_randomness(self._device):
                self.data.load_state_dict(place["loader"])
                self.data.state_dict()  # torchdata loads lazily, and draws a seed when it does
                if isinstance(self.data, DataLoader) and (not place["exhausted"] or self._ranks.size > 1):
                    iter(self.data)  # the rest of an epoch that was ended early, or at the ranks' common length
        self._match_workers(place["now"])
        self._set_generators(place["now"])

    def _after(self, place: Place, done: int) -> Iterator[Any]:
        data: Iterable[Any] = self.data
        doubt = f"the data raised at batch {done + 1}, and may have moved on by then"
        if place.get("goes_on") or (self._is_stateful and place["loader"] is not None):
            if place.get("failed"):
                _warn_inexact(doubt)
            if not place.get("goes_on"):  # which is the very iterator that was paused
                self._set_counters(place["start"])
                self.data.load_state_dict(place["loader"])
            return iter(data)
        self._rewind(place["start"])
        iterator = iter(data)
        self._read_again(iterator, done, place["batches"] or ())
        if not place.get("failed"):
            self._set_generators(place["now"])  # others may draw on them too
            return iterator
        streams = trees.fingerprint(randomness.capture())
        retried = list(itertools.islice(iterator, 1))
        if streams != trees.fingerprint(randomness.capture()):
            _warn_inexact(doubt)
        return itertools.chain(retried, iterator)

    def _read_again(self, iterator: Iterator[Any], done: int, fingerprints: Sequence[str | None]) -> None:
        """Pass over the batches that are done, and see that they are those which were trained on."""
        self._first = self._latest = next(iterator, None)
        streams = self._shared_streams()
        for number in range(2, done + 1):
            if number == done and self._before_latest:  # this read loads the batch that comes next
                self._set_streams(self._before_latest)
                streams = ""
            self._latest = next(iterator, self._latest)
        recurring = {1: self._first}
        # Data that draws on the global streams found them moved by the model, so only its first batch recurs.
        if streams == self._shared_streams():
            recurring[done] = self._latest
        for (number, batch), saved in zip(recurring.items(), fingerprints, strict=False):
            if saved not in (None, trees.fingerprint(batch), trees.fingerprint(batch, is_leaf=trees.is_record)):
                warn(  # the last form is that of version 1
                    f"The resume is not exact: batch {number} of this epoch is not the one that was trained on. The "
                    "data has changed, or draws on randomness that is not saved. Use a loader with a state_dict."
                )
                break

    def _shared_streams(self) -> str:
        return trees.fingerprint([randomness.capture(), *map(randomness.state_of, self._shared)])

    def _keeping_the_streams(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while True:
            before = self._streams()
            if (batch := next(iterator, _END)) is _END:
                return
            self._before_latest = before
            yield batch

    def _streams(self) -> dict[str, Any]:
        return self._snapshot() | {"random": randomness.capture(self._device)}

    def _set_streams(self, streams: Mapping[str, Any]) -> None:
        self._set_generators(streams)
        randomness.restore(streams["random"], self._device)

    def _until_all_stop(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """The other ranks wait for this one's gradients, so if its workers die of a signal, it repeats a batch."""
        try:
            yield from iterator
        except Exception:
            latest = self._latest
            if not self._is_signalled() or latest is None:
                raise
            while True:
                self._has_strayed = True
                yield latest

    def _in_step(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Without a length, the ranks find out batch by batch when the first of them has run out."""
        while True:
            batch = next(iterator, _END)
            if self._ranks.maximum(batch is _END)[0]:
                return
            yield batch

    def _agree_on_length(self) -> None:
        if isinstance(self.data, Sequence):
            own_sizes: set[int | None] = set(map(size_of, self.data[:-1]))
        else:
            own_sizes = {getattr(self.data, "batch_size", None)}
        lengths, all_sizes = zip(*self._ranks.gather((self.length, own_sizes)), strict=True)
        sizes = set().union(*all_sizes)
        self.length = None if None in lengths else min(lengths)
        self.sizes_agree = self.length is not None and len(sizes) <= 1 and None not in sizes
        if self.length and max(lengths) > self.length and self.data is self.original and self._ranks.rank == 0:
            warn(f"The ranks have {list(lengths)} batches. Each epoch ends after {self.length}, on all of them.")

    @property
    def _is_stateful(self) -> bool:
        return loaders.is_stateful(self.data)

    def _snapshot(self) -> dict[str, Any]:
        return state_of(self.data)

    def _set_generators(self, snapshot: Mapping[str, Any]) -> None:
        for generator, state in zip(loaders.generators_of(self.data), snapshot["generators"], strict=False):
            randomness.set_state(generator, state)
        self._set_counters(snapshot)

    def _set_counters(self, snapshot: Mapping[str, Any]) -> None:
        for name in loaders.epoch_counters(self.data).keys() & snapshot.get("counters", {}).keys():
            setattr(self.data, name, snapshot["counters"][name])

    def _match_workers(self, snapshot: Mapping[str, Any]) -> None:
        """Persistent workers draw their seed at their first epoch only, so they must be as old as they were."""
        if not getattr(self.data, "persistent_workers", False) or self._is_stateful:
            return
        if not snapshot["workers_started"]:
            self.data._iterator = None
        elif self.data._iterator is None:
            with preserved_randomness(self._device):
                iter(self.data)
            warn(
                "Persistent workers' random streams are not saved. The order of the data is resumed exactly, "
                "but any random augmentation in them is not. Turn persistent_workers off for an exact resume."
            )


def state_of(data: Any) -> dict[str, Any]:
    """What a loader carries from one epoch to the next, short of a `state_dict`."""
    return {
        "generators": list(map(randomness.state_of, loaders.generators_of(data))),
        "workers_started": getattr(data, "_iterator", None) is not None,
        "counters": loaders.epoch_counters(data),
    }


def _warn_inexact(cause: str) -> None:
    warn(f"The run is not exact: {cause}. For the exact run, resume from an earlier checkpoint.")


def _recognisable(batch: Any) -> str | None:
    """The batch's fingerprint, unless it may have been changed in place since it was read."""
    changed = any(getattr(leaf, "_version", 0) for leaf in trees.tree_leaves(batch))
    return None if batch is None or changed else trees.fingerprint(batch)
