"""The mark and the version that a run's state carries."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hooklib.core.errors import CheckpointError

VERSION = 2
HEADER = {"format": "hooklib.checkpoint", "version": VERSION}


class DamagedError(CheckpointError):
    """The file is cut off or corrupted, or was never a checkpoint."""


def check(state: Any, subject: str) -> None:
    if not isinstance(state, Mapping) or state.get("format") != HEADER["format"]:
        raise DamagedError(f"{subject} is not a hooklib checkpoint.")
    if state.get("version") not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{subject} has format version {state.get('version')!r}, and this hooklib reads up to "
            f"version {VERSION}. Upgrade hooklib to open a newer one."
        )
