"""Keeping the replicas of a DDP or `fully_shard` model in step."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hooklib.backend.wrappers import is_a, sharded_modules, shells
from hooklib.core.errors import warn


class Replicas:
    def __init__(self, model: Any) -> None:
        self.ddp = next((shell for shell in shells(model) if is_a(shell, "DistributedDataParallel")), None)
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
            if self.ddp._comm_hooks:
                warn("Freezing or unfreezing has rebuilt DDP: register its communication hook again.")
            group = self.ddp.process_group
            if group is not sys.modules["torch.distributed"].group.WORLD:
                raise ValueError("Parameters cannot be frozen in mid-run under DDP with a process group of its own.")
            self.ddp._remove_autograd_hooks()
            self.ddp.__setstate__(self.ddp.__getstate__())
            self._trainable = flags

    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, as DDP would at its next forward pass."""
        if self.ddp and self.ddp.will_sync_module_buffers():
            self.ddp._sync_buffers()

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters]
