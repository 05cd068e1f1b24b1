"""Splitting data between ranks, unless it is split already. No sample is repeated to fill a rank up."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from hooklib.backend import randomness, trees
from hooklib.backend.ranks import Ranks


def split(data: Any, ranks: Ranks, seed: int | None) -> Any:
    """This rank's share. `seed` orders shuffled training data, and is None for validation.

    Data counts as split if it has a `DistributedSampler`, or if a sample of it differs between the ranks.
    """
    if ranks.size == 1:
        return data
    if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
        return _split_loader(data, ranks, seed)
    if isinstance(data, Sequence):
        sample = [len(data), *(data[i] for i in {0, len(data) // 2, len(data) - 1} if data)]
        return list(data)[ranks.rank :: ranks.size] if _same_everywhere(sample, ranks) else data
    return _Stream(data, ranks)


def _split_loader(loader: DataLoader[Any], ranks: Ranks, seed: int | None) -> DataLoader[Any]:
    by_sample = loader.batch_size is not None or loader.batch_sampler is None
    source: Any = loader.sampler if by_sample else loader.batch_sampler
    dataset: Any = loader.dataset
    if isinstance(getattr(source, "sampler", source), DistributedSampler):
        if seed is not None or not by_sample:
            return loader
        share: Any = range(source.rank, len(dataset), source.num_replicas)
    else:
        share = _Share(source, ranks, seed or 0)
        with randomness.preserved_randomness(seed=0):
            start = share.order()[:2]
            sample = [len(source), start, [dataset[index] for index in trees.tree_leaves(start)][:2]]
        if not _same_everywhere(sample, ranks):
            return loader
    twin = copy.copy(loader)
    batches = BatchSampler(share, loader.batch_size, loader.drop_last) if loader.batch_size else None
    samplers = {"sampler": share, "batch_sampler": batches} if by_sample else {"batch_sampler": share}
    vars(twin).update(samplers, _iterator=None)  # a loader refuses to have these assigned
    return twin


class _Share:
    """Every n-th item of a sampler whose order is made the same on all ranks."""

    def __init__(self, source: Any, ranks: Ranks, seed: int) -> None:
        self.source = source
        self.ranks = ranks
        self.seed = seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)

    def order(self) -> list[Any]:
        with randomness.preserved_randomness(seed=self.seed + self.epoch):
            return list(_on_the_global_stream(self.source))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.order()[self.ranks.rank :: self.ranks.size])

    def __len__(self) -> int:
        return len(range(self.ranks.rank, len(self.source), self.ranks.size))


class _Stream:
    """Every n-th batch, if the ranks' streams start with the same one."""

    def __init__(self, source: Any, ranks: Ranks) -> None:
        self.source = source
        self.ranks = ranks

    def __iter__(self) -> Iterator[Any]:
        iterator = iter(self.source)
        first = list(itertools.islice(iterator, 1))
        batches = itertools.chain(first, iterator)
        shared = _same_everywhere(first, self.ranks)
        return itertools.islice(batches, self.ranks.rank, None, self.ranks.size) if shared else batches


def _on_the_global_stream(sampler: Any) -> Any:
    if getattr(sampler, "generator", None) is None and not hasattr(sampler, "sampler"):
        return sampler
    twin = copy.copy(sampler)
    if hasattr(twin, "sampler"):
        twin.sampler = _on_the_global_stream(twin.sampler)
    else:
        twin.generator = None
    return twin


def _same_everywhere(sample: Any, ranks: Ranks) -> bool:
    return len(set(ranks.gather(trees.fingerprint(sample)))) == 1
