"""Copying a state into host buffers, so that training can go on while it is written."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from hooklib.backend import trees
from hooklib.backend.weights import identity_of
from hooklib.backend.wrappers import is_sharded, wait_for


class Stage:
    """The buffers are kept from one state to the next, since fresh memory costs several times the copy."""

    def __init__(self) -> None:
        self._buffers: dict[Any, list[Tensor]] = defaultdict(list)

    def copy(self, state: Any) -> Any:
        """It is good until the next call."""
        spare = self._buffers
        self._buffers = defaultdict(list)
        copies: dict[Any, Any] = {}
        devices = set()

        def staged(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf if isinstance(leaf, str | int | float | None) else copy.deepcopy(leaf)
            if (key := identity_of(leaf)) not in copies:
                devices.add(leaf.device)
                copies[key] = self._on_host(leaf.detach(), spare)
            return copies[key]

        result = trees.tree_map(staged, state)
        for device in devices:
            wait_for(device)
        return result

    def _on_host(self, tensor: Any, spare: dict[Any, list[Tensor]]) -> Any:
        if is_sharded(tensor):
            return type(tensor)(self._on_host(tensor.to_local(), spare), tensor._spec, requires_grad=False)
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            return tensor if tensor.is_meta else tensor.to("cpu", copy=True)
        kind = (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cuda)
        buffer = spare[kind].pop() if spare[kind] else torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        self._buffers[kind].append(buffer)
        return buffer.copy_(tensor, non_blocking=tensor.is_cuda)
