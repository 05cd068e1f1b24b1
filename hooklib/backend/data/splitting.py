"""Splitting data between ranks, unless it is split already. No sample is repeated to fill a rank up."""

from __future__ import annotations

import copy
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from attrs import frozen
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler

from hooklib.backend import randomness, trees
from hooklib.backend.data import loaders
from hooklib.backend.ranks import Ranks
from hooklib.core.errors import warn

_SAMPLES = 8
_SETTLE = "To settle it, pass Trainer(split_data=True or False)."


@frozen
class Splitter:
    """`wanted` is the user's word on whether to split. Without it, data is split if it is the same on all ranks."""

    ranks: Ranks
    wanted: bool | None = None

    def share_of(self, data: Any, seed: int | None) -> Any:
        """This rank's share. `seed` orders shuffled training data, and is None for validation."""
        if self.ranks.size == 1:
            return data
        if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
            return self._share_of_loader(data, seed)
        if self.wanted is False:
            return data
        if not isinstance(data, Sequence):
            return _Stream(data, self)
        sample = [len(data), *(data[i] for i in {0, len(data) // 2, len(data) - 1} if data)]
        return list(data)[self.ranks.rank :: self.ranks.size] if self.splits(sample, "batches") else data

    def share_of_batches(self, data: Any) -> Any:
        """Like a validation share, but the ranks are dealt whole batches in turn, so that their order is known."""
        if self.ranks.size == 1 or not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
            return self.share_of(data, None)
        if data.batch_size is None:
            return self.share_of(data, None)
        splitter = self
        batches: Any = data.batch_sampler
        if isinstance(data.sampler, DistributedSampler):
            splitter = Splitter(self.ranks, wanted=True)
            dataset: Any = data.dataset
            batches = BatchSampler(range(len(dataset)), data.batch_size, drop_last=False)
        whole = copy.copy(data)
        vars(whole).update(batch_sampler=batches, batch_size=None, _iterator=None)
        share = splitter.share_of(whole, None)
        return data if share is whole else share

    def splits(self, sample: Any, what: str) -> bool:
        """Whether to split the data that this sample is from."""
        if self.wanted is not None:
            return self.wanted
        is_shared = self._is_same_everywhere(sample)
        if is_shared:
            self._tell(f"The ranks have the same {what}, so the data is split between them.")
        else:
            self._tell(f"The ranks have different {what}, so the data counts as split already.")
        return is_shared

    def _share_of_loader(self, loader: DataLoader[Any], seed: int | None) -> DataLoader[Any]:
        by_sample = loader.batch_size is not None or loader.batch_sampler is None
        source: Any = loader.sampler if by_sample else loader.batch_sampler
        dataset: Any = loader.dataset
        if self._knows_its_rank(source):
            self._tell("The sampler knows its rank, so the data counts as split already.")
            if seed is not None or not by_sample or not isinstance(source, DistributedSampler):
                return loader
            share: Any = range(source.rank, len(dataset), source.num_replicas)
        elif self.wanted is False:
            return loader
        else:
            share = _Share(source, self.ranks, seed or 0)
            with loaders.preserved_generators(loader):
                order = share.order()
                if not self.wanted and not self._has_shared_samples(dataset, source, trees.tree_leaves(order)):
                    return loader
            if not self._is_same_everywhere(order[:64]):
                share.follow_first_rank()
        twin = copy.copy(loader)
        batches = BatchSampler(share, loader.batch_size, loader.drop_last) if loader.batch_size else None
        samplers = {"sampler": share, "batch_sampler": batches} if by_sample else {"batch_sampler": share}
        vars(twin).update(samplers, _iterator=None)  # a loader refuses to have these assigned
        return twin

    def _knows_its_rank(self, sampler: Any) -> bool:
        parts = [sampler, getattr(sampler, "sampler", None)]
        if any(isinstance(part, DistributedSampler) for part in parts):
            return True
        places = [(getattr(part, "rank", None), getattr(part, "num_replicas", None)) for part in parts]
        places += [(getattr(part, "process_index", None), getattr(part, "num_processes", None)) for part in parts]
        return all(self.ranks.gather((self.ranks.rank, self.ranks.size) in places))

    def _has_shared_samples(self, dataset: Any, sampler: Any, indices: list[Any]) -> bool:
        """Samples are read twice, so that the parts which the data set augments at random can be left aside."""
        if all(isinstance(index, int) for index in indices):
            indices = sorted(indices)
        chosen = indices[:: len(indices) // _SAMPLES + 1]
        if not self._is_same_everywhere([len(sampler), chosen]):
            return self.splits([len(sampler), chosen], "indices")
        first = _read(dataset, chosen)
        second = _read(dataset, chosen)
        own_random = {path for path in first if first[path] != second.get(path)}
        random = set().union(*self.ranks.gather(own_random))
        is_shared = self.splits({path: first[path] for path in first if path not in random}, "samples")
        if is_shared and random and self.ranks.rank == 0:
            warn(
                "The data set gives other values each time that a sample is read. The ranks' loaders agree in all "
                f"else, so the data is taken to be the same, and is split between them. {_SETTLE}"
            )
        return is_shared

    def _is_same_everywhere(self, sample: Any) -> bool:
        return len(set(self.ranks.gather(trees.fingerprint(sample)))) == 1

    def _tell(self, choice: str) -> None:
        if self.ranks.rank == 0:
            logging.getLogger("hooklib").info("%s %s", choice, _SETTLE)


def _read(dataset: Any, indices: list[Any]) -> dict[trees.Path, list[str]]:
    """For each part of a sample, its fingerprint in each of these."""
    parts: dict[trees.Path, list[str]] = {}
    with randomness.preserved_randomness(seed=0):
        for index in indices:
            for path, leaf in trees.with_paths(dataset[index]):
                parts.setdefault(path, []).append(trees.fingerprint(leaf))
    return parts


class _Share:
    """Every n-th item of a sampler whose order is made the same on all ranks."""

    def __init__(self, source: Any, ranks: Ranks, seed: int) -> None:
        self.source = source
        self.ranks = ranks
        self.seed = seed
        self.epoch = 0
        self._follows_first_rank = False

    def follow_first_rank(self) -> None:
        """For a sampler that draws on randomness of its own."""
        self._follows_first_rank = True

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)

    def order(self) -> list[Any]:
        with randomness.preserved_randomness(seed=self.seed + self.epoch):
            return list(_on_the_global_stream(self.source))

    def __iter__(self) -> Iterator[Any]:
        order = self.ranks.on_first(self.order) if self._follows_first_rank else self.order()
        return iter(order[self.ranks.rank :: self.ranks.size])

    def __len__(self) -> int:
        return len(range(self.ranks.rank, len(self.source), self.ranks.size))


class _Stream:
    """Every n-th batch, if the ranks' streams start with the same one."""

    def __init__(self, source: Any, splitter: Splitter) -> None:
        self.source = source
        self.splitter = splitter
        self.is_dealt = False

    def __iter__(self) -> Iterator[Any]:
        iterator = iter(self.source)
        first = list(itertools.islice(iterator, 1))
        batches = itertools.chain(first, iterator)
        ranks = self.splitter.ranks
        self.is_dealt = self.splitter.splits(first, "first batches")
        return itertools.islice(batches, ranks.rank, None, ranks.size) if self.is_dealt else batches


def _on_the_global_stream(sampler: Any) -> Any:
    if not isinstance(getattr(sampler, "generator", None), torch.Generator) and not hasattr(sampler, "sampler"):
        return sampler
    twin = copy.copy(sampler)
    if hasattr(twin, "sampler"):
        twin.sampler = _on_the_global_stream(twin.sampler)
    elif isinstance(twin, RandomSampler):
        twin.generator = None
    else:  # not all of them take None
        twin.generator = torch.default_generator
    return twin
