"""A tensor's checksum. It is summed where the tensor is, and comes out the same on any device."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from hooklib.backend import trees
from hooklib.backend.wrappers import is_sharded

_WIDTH = 4096  # of the table of words whose rows and columns are summed


def has_a_checksum(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_quantized:
        return False
    return tensor.device.type in ("cpu", "cuda", "mps") and (is_sharded(tensor) or type(tensor.data) is Tensor)


def checksum(tensor: Tensor) -> str:
    """For a sharded tensor, all ranks must ask together."""
    whole = tensor.data
    if is_sharded(whole):
        whole = whole.to(whole.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    flat = whole.contiguous().reshape(-1)
    if flat.storage_offset() * flat.element_size() % 4:
        flat = flat.clone()
    raw = flat.view(torch.uint8)
    size = len(raw) // (4 * _WIDTH) * (4 * _WIDTH)
    table = raw[:size].view(torch.int32).view(-1, _WIDTH) if size else None
    sums = [] if table is None else [table.sum(axis, dtype=torch.int32) for axis in (0, 1)]
    return trees.fingerprint([str(whole.dtype), *whole.shape, *sums, raw[size:]])[:16]
