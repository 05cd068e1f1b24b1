"""The gradients that wait for an update."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from weakref import ref

from hooklib.backend.wrappers import is_sharded, optimized


class WaitingGradients:
    """A loop may clear its gradients before the backward pass, so those of the last update can still be there.

    They are told from new ones by the tensor and its version, which takes no read from the device.
    """

    def __init__(self, optimizers: Iterable[Any]) -> None:
        self._optimizers = list(optimizers)
        self._spent: dict[int, tuple[ref[Any], int]] = {}  # by the id of the parameter
        self.all_are_spent = False  # set by one who will know of the next backward pass, in place of `spend`

    def spend(self, optimizers: Iterable[Any]) -> None:
        """These optimizers have made their update."""
        self.all_are_spent = False
        spent = self._spent
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if (grad := parameter.grad) is not None:
                        spent[id(parameter)] = ref(grad), grad._version

    def may_wait(self) -> bool:
        """`fully_shard` hides the gradients that it has yet to exchange."""
        return any(True for _ in self._waiting()) or any(map(is_sharded, optimized(self._optimizers)))

    def state_dict(self) -> dict[int, Any]:
        """By the parameter's place. Those that were set to zero after their update are as good as none."""
        return {index: grad.detach() for index, grad in self._waiting() if _has_values(grad)}

    def load_state_dict(self, saved: Mapping[int, Any]) -> None:
        """Any others count as spent."""
        self.spend(self._optimizers)
        for index, parameter in enumerate(optimized(self._optimizers)):
            if index in saved:
                from hooklib.backend.weights import sharded_like

                parameter.grad = sharded_like(parameter, saved[index]).to(parameter.device, copy=True)

    def _waiting(self) -> Iterator[tuple[int, Any]]:
        for index, parameter in enumerate(() if self.all_are_spent else optimized(self._optimizers)):
            if (grad := parameter.grad) is not None:
                spent = self._spent.get(id(parameter))
                if spent is None or spent[1] != grad._version or spent[0]() is not grad:
                    yield index, grad


def _has_values(grad: Any) -> bool:
    return is_sharded(grad) or grad.is_sparse or bool(grad.any())
