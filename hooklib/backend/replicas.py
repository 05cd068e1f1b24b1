"""Keeping the replicas of a DDP or `fully_shard` model in step."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hooklib.backend.ranks import Ranks
from hooklib.backend.wrappers import ddp_of, is_module, is_sharded, named_buffers, outside_parameters, sharded_modules
from hooklib.core.errors import RefusedError


def is_replicated(model: Any, ranks: Ranks) -> bool:
    """Whether each of these ranks has a replica of the model. DDP treats a group of one like any other."""
    if ranks.size > 1:
        return is_module(model)
    ddp = ddp_of(model)
    return ddp is not None and ddp.process_group.size() == 1


class Replicas:
    def __init__(self, model: Any) -> None:
        self.ddp = ddp_of(model)
        self.sharded = sharded_modules(model)
        self._parameters = list(model.parameters())
        self._trainable = self._flags()

    @contextmanager
    def unsynchronised(self) -> Iterator[None]:
        """Keep the gradients of the passes inside on this rank, until the next pass outside."""
        if self.ddp:
            with self.ddp.no_sync():
                yield
            return
        for module in self.sharded:
            module.set_requires_gradient_sync(False, recurse=False)
        try:
            yield
        finally:
            for module in self.sharded:
                module.set_requires_gradient_sync(True, recurse=False)

    def follow_freezing(self) -> None:
        """DDP exchanges the gradients that were trainable when it was built. Rebuild it if those changed."""
        if self.ddp and (flags := self._flags()) != self._trainable and any(flags):
            group = self.ddp.process_group
            if group is not sys.modules["torch.distributed"].group.WORLD:
                raise ValueError("Parameters cannot be frozen in mid-run under DDP with a process group of its own.")
            self.ddp._remove_autograd_hooks()
            self.ddp.__setstate__(self.ddp.__getstate__())
            communication_hooks = self.ddp._comm_hooks
            self.ddp._comm_hooks = []
            for hook, state in communication_hooks:
                self.ddp.register_comm_hook(state, hook)
            self._trainable = flags

    def share_buffers(self, averaged: Mapping[str, Any]) -> None:
        """Give every rank the buffers of rank 0, as DDP would at its next forward pass, and their average too."""
        if self.ddp and self.ddp.will_sync_module_buffers():
            self.ddp._sync_buffers()
            from hooklib.backend.weights import keys_by_name

            keys = keys_by_name(self.ddp) if averaged else {}
            for key in [keys[name][0] for name in named_buffers(self.ddp) if name in keys]:
                if key in averaged:
                    sys.modules["torch.distributed"].broadcast(averaged[key], group=self.ddp.process_group, group_src=0)

    def check_for_drift(self, ranks: Ranks) -> None:
        """DDP keeps the gradients equal, and never looks at the weights again."""
        if not self.ddp or self.ddp._comm_hooks or self.ddp.parameters_to_ignore:
            return
        from hooklib.backend.gradients import total_norm

        size = float(total_norm([parameter.detach() for parameter in self._parameters if parameter.requires_grad]))
        largest, negative_smallest = ranks.maximum(size, -size)
        if largest + negative_smallest > 1e-6 * largest:
            raise RefusedError(
                "The ranks' weights have drifted apart. A hook that changes weights or gradients must do the same "
                "on all ranks: not under rank_zero_only(), nor with each rank's own random numbers."
            )

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]


class ExtraParameters:
    """The optimized parameters that are not in the model, and that DDP therefore knows nothing of."""

    def __init__(self, model: Any, optimizers: list[Any], ranks: Ranks) -> None:
        self._model = model
        self._optimizers = optimizers
        self._ranks = ranks
        self._groups = 0
        self._parameters: list[Any] = []

    def equalise(self) -> None:
        """Give all ranks the values of rank 0."""
        self._groups = self._count_groups()
        self._parameters = [p for p in outside_parameters(self._model, self._optimizers).values() if not is_sharded(p)]
        for parameter in self._parameters:
            sys.modules["torch.distributed"].broadcast(parameter.data, 0)

    def average_gradients(self) -> None:
        if self._count_groups() != self._groups:
            self.equalise()
        if not self._parameters:
            return
        used = self._ranks.maximum(*(parameter.grad is not None for parameter in self._parameters))
        for parameter in itertools.compress(self._parameters, used):
            if parameter.grad is None:
                parameter.grad = parameter.new_zeros(parameter.shape)
            sys.modules["torch.distributed"].all_reduce(parameter.grad.div_(self._ranks.size))

    def _count_groups(self) -> int:
        return sum(len(optimizer.param_groups) for optimizer in self._optimizers)
