"""The torch modules that a user gives as `loss_fn`, `step_fn` or metrics."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hooklib.backend import devices, trees


class SideModules:
    """They go to the device. Those of their buffers that training changes, such as a running centre, are saved."""

    def __init__(self, functions: Iterable[Any], model: nn.Module, device: torch.device) -> None:
        modules = [module for function in functions for module in _behind(function)]
        inside = set(model.modules())
        devices.move_modules(modules, device, leaving=inside)
        self._device = device
        self._parts = {
            f"{index}.{name}": part
            for index, module in enumerate(modules)
            for name, part in module.named_modules()
            if part not in inside
        }
        self._at_first = {key: trees.fingerprint(buffer) for key, buffer in self._buffers().items()}

    def state_dict(self) -> dict[tuple[str, str], Tensor]:
        buffers = self._buffers().items()
        return {key: buffer.detach() for key, buffer in buffers if trees.fingerprint(buffer) != self._at_first.get(key)}

    def load_state_dict(self, state: Mapping[tuple[str, str], Tensor]) -> None:
        for (part, name), value in state.items():
            if part in self._parts and hasattr(self._parts[part], name):
                setattr(self._parts[part], name, value.to(self._device))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """A context after which their buffers are as they were."""
        before = {key: buffer.clone() for key, buffer in self._buffers().items()}
        try:
            yield
        finally:
            self.load_state_dict(before)

    def _buffers(self) -> dict[tuple[str, str], Tensor]:
        parts = self._parts.items()
        return {(key, name): buffer for key, part in parts for name, buffer in part.named_buffers(recurse=False)}


def _behind(function: Any) -> list[nn.Module]:
    """The module that it is, or is a method of, or that a `partial` has been given."""
    if isinstance(function, functools.partial):
        given = [function.func, *function.args, *function.keywords.values()]
        return [module for one in given for module in _behind(one)]
    owner = getattr(function, "__self__", function)
    return [owner] if isinstance(owner, nn.Module) else []
