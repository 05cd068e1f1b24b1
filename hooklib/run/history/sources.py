"""Any recorded run as a `History`."""

from __future__ import annotations

import os
from typing import Any

from hooklib.reporting.logs import records
from hooklib.run.history import files
from hooklib.run.history.history import History, load_history


def recorded(source: Any) -> tuple[History, bool]:
    """The source as a history, and whether hooklib recorded it."""
    if isinstance(source, History):
        return source, True
    if not isinstance(source, str | os.PathLike):
        return History(records.from_memory(source)), False
    history, is_own = files.load(source, load_history)
    return history if is_own else History(records.with_plain_names(history.rows)), is_own
