"""When a run saves by itself."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from hooklib.backend.ranks import Ranks
from hooklib.core import checks

TAG = "autosave"
_MOST_SKIPS = 100  # of the points at which several ranks could compare their clocks


def checked_interval(seconds: float | None, has_folder: bool) -> float | None:
    checked = None if seconds is None else checks.number("autosave", seconds, "[0, inf]")
    return checked if has_folder else None


class Autosave:
    """It is due once `interval` seconds of training have passed without a checkpoint to resume from."""

    def __init__(self, interval: float | None, clock: Callable[[], float], ranks: Ranks) -> None:
        self.is_on = interval is not None
        self._interval = math.inf if interval is None else interval
        self._clock = clock
        self._ranks = ranks
        self.restart()

    def restart(self) -> None:
        self.not_before = time.monotonic() + self._interval  # which is cheap enough to look at after every update
        self._saved_at = self._clock()
        self._elapsed = 0.0  # at the last look
        self._skips = self._skipped = 0

    def is_due(self, may_skip: bool) -> bool:
        """All ranks ask together. If they `may_skip`, they compare clocks only as often as the time left calls for."""
        if self._interval == math.inf:
            return False
        if may_skip and self._ranks.size > 1 and self._skipped < self._skips:
            self._skipped += 1
            return False
        (elapsed,) = self._ranks.maximum(self._clock() - self._saved_at)
        left = max(self._interval - elapsed, 0)
        pace = max(elapsed - self._elapsed, 1e-9) / (self._skipped + 1)
        self._skips = int(min(left / pace / 2, 2 * self._skipped + 1, _MOST_SKIPS))
        self._skipped = 0
        self._elapsed = elapsed
        self.not_before = time.monotonic() + left
        return not left
