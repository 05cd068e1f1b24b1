"""Talking to the other ranks. With one process, every call is trivial and needs no torch."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from hooklib.core.metrics import Mean

T = TypeVar("T")
_HOST_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Ranks:
    """One process on its own."""

    rank = 0
    size = 1
    group: Any = None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value]

    def maximum(self, *values: float) -> list[float]:
        """Each number's maximum over the ranks, in one small collective."""
        return list(values)

    def mean(self, value: float) -> float:
        return value

    def on_each(self, function: Callable[[], T]) -> list[T]:
        """Every rank's result. If the function raises on any rank, it raises on all."""
        return [function()]

    def on_first(self, function: Callable[[], T]) -> T:
        """Run on rank 0 alone, and give every rank the result or the error."""
        result: Any = self.on_each(lambda: None if self.rank else function())[0]
        return result  # type: ignore[no-any-return]

    def swap(self, key: str, expected: str, value: str) -> str:
        """Post `value` under `key` if `expected` stands there, without waiting for anyone. Returns what then stands."""
        return value

    def apart(self) -> Ranks:
        """The same ranks, for another thread to talk to. All must ask for that together."""
        return self


class _Distributed(Ranks):
    """The default process group, spoken to through gloo so that no decision waits for a GPU."""

    def __init__(self) -> None:
        import torch.distributed as dist

        self._dist = dist
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        if dist.group.WORLD not in _HOST_GROUPS:
            _HOST_GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_timeout_of(dist.group.WORLD))
        self.group = _HOST_GROUPS[dist.group.WORLD]
        self._store = dist.distributed_c10d._get_default_store()

    def apart(self) -> Ranks:
        twin = copy.copy(self)
        twin.group = self._dist.new_group(backend="gloo", timeout=_timeout_of(self.group))
        return twin

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        self._dist.all_gather_object(values, value, group=self.group)
        return values

    def maximum(self, *values: float) -> list[float]:
        return self._reduced(values, self._dist.ReduceOp.MAX)

    def mean(self, value: float) -> float:
        return self._reduced((value,), self._dist.ReduceOp.SUM)[0] / self.size

    def _reduced(self, values: tuple[float, ...], operation: Any) -> list[float]:
        import torch

        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        self._dist.all_reduce(tensor, operation, group=self.group)
        return tensor.tolist()

    def on_each(self, function: Callable[[], T]) -> list[T]:
        try:
            result = function()
        except Exception as error:
            self.gather((None, _sendable(error)))
            raise
        results = self.gather((result, None))
        for rank, (_, failure) in enumerate(results):
            if failure is not None:
                failure.add_note(f"raised on rank {rank}")
                raise failure
        return [result for result, _ in results]

    def swap(self, key: str, expected: str, value: str) -> str:
        return str(self._store.compare_set(key, expected, value).decode())


def current_ranks() -> Ranks:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return _Distributed()
    return Ranks()


def reduce_means(ranks: Ranks, values: Mapping[str, Mean]) -> dict[str, float]:
    """Each metric's mean over the ranks that have it, by count."""
    if ranks.size == 1:
        return {name: mean.value for name, mean in values.items()}
    shares: dict[str, list[Mean]] = {}
    for of_a_rank in ranks.gather(dict(values)):
        for name, mean in of_a_rank.items():
            shares.setdefault(name, []).append(mean)
    return {name: _weighted([mean for mean in means if mean.count]) for name, means in shares.items()}


def _weighted(means: list[Mean]) -> float:
    if not means:
        return math.nan
    if len({mean.value for mean in means}) == 1:
        return float(means[0].value)  # equal values stay as they are, to the bit
    return float(sum(mean.value * mean.count for mean in means) / sum(mean.count for mean in means))


def _timeout_of(group: Any) -> Any:
    """None, for torch's default, if the group's backend does not tell."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None)


def _sendable(error: Exception) -> Exception:
    import pickle

    try:
        sent: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
    return sent
