"""Training under `torch.compile(mode="reduce-overhead")`, where each pass overwrites the results of the one before."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hooklib.backend.wrappers import is_sharded


def are_used_by(*callables: Any) -> bool:
    """Whether any of these functions or modules, or a part of one, is compiled to CUDA graphs."""
    modules = [module for one in callables if isinstance(one, nn.Module) for module in one.modules()]
    inside: list[Any] = [vars(module).get(name) for module in modules for name in ("forward", "_compiled_call_impl")]
    configs = [one.get_compiler_config() for one in [*callables, *inside] if hasattr(one, "get_compiler_config")]
    return any(config is None or config.get("triton.cudagraphs") for config in configs)  # None: another backend


def begin_pass() -> None:
    torch.compiler.cudagraph_mark_step_begin()


class GradientBuffers:
    """Autograd makes a graph's own output the first `.grad`. To be added to, it must be in memory that stays."""

    def __init__(self) -> None:
        self._buffers: dict[Tensor, Tensor] = {}

    def take_over(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            grad = parameter.grad
            if grad is not None and grad is not self._buffers.get(parameter) and not is_sharded(grad):
                parameter.grad = self._buffers[parameter] = grad.clone()
