"""What the name of a checkpoint says. This needs no torch."""

from __future__ import annotations

import re
from collections.abc import Iterable

from attrs import frozen

_NAME = re.compile(r"(?P<tag>[^.].*)-(?P<serial>\d{6,})-epoch(?P<epoch>\d+)-step(?P<step>\d+)\.(pt|dcp)")


@frozen
class Name:
    tag: str
    serial: int
    place: tuple[int, int]  # the epoch and the step

    @classmethod
    def of(cls, name: str) -> Name:
        match = _NAME.fullmatch(name)
        assert match
        return cls(match["tag"], int(match["serial"]), (int(match["epoch"]), int(match["step"])))


def is_a_checkpoints(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def newest_first(names: Iterable[str]) -> list[str]:
    """Those that are named like a checkpoint."""
    return sorted(filter(is_a_checkpoints, names), key=lambda name: (Name.of(name).serial, name), reverse=True)
