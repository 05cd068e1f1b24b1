"""Autocast and loss scaling."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch

from hooklib.core import checks

PrecisionName = Literal["fp32", "bf16", "fp16", "auto"]
_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16, "auto": None}


class Precision:
    """`autocast()` is a context that does nothing in fp32, and `scaler` is None except in fp16."""

    def __init__(self, name: PrecisionName, device: torch.device) -> None:
        checks.choice("precision", name, _DTYPES)
        if name == "auto" and device.type == "cuda":
            name = "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
        self.name: PrecisionName = "fp32" if name == "auto" else name
        if name == "fp16" and device.type == "mps":
            _check_can_scale(device)
        self.scaler = torch.GradScaler(device.type) if name == "fp16" else None
        self.autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        if dtype := _DTYPES[name]:
            self.autocast = functools.partial(torch.autocast, device.type, dtype)


def _check_can_scale(device: torch.device) -> None:
    """Older versions of torch unscale in float64, which MPS lacks."""
    weight = torch.ones(1, device=device, requires_grad=True)
    scaler = torch.GradScaler(device.type)
    try:
        scaler.scale(weight.sum()).backward()
        scaler.unscale_(torch.optim.SGD([weight]))
    except (TypeError, NotImplementedError) as error:
        raise ValueError(f"torch {torch.__version__} cannot scale a loss on {device}. Use bf16, or upgrade.") from error
