"""torch's foreach operations, on tensors of any mix of devices and dtypes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor


def foreach_groups(*columns: Iterable[Tensor]) -> list[tuple[list[Tensor], ...]]:
    """The `columns`, split so that in each part a column has one device and one dtype, as a foreach call needs.

    >>> mixed = [torch.ones(1), torch.ones(1).half(), torch.ones(2)]
    >>> [len(part) for (part,) in foreach_groups(mixed)]
    [2, 1]
    """
    groups: dict[Any, list[tuple[Tensor, ...]]] = defaultdict(list)
    for row in zip(*columns, strict=True):
        groups[tuple([(type(tensor), tensor.device, tensor.dtype) for tensor in row])].append(row)
    return [tuple(map(list, zip(*rows, strict=True))) for rows in groups.values()]
