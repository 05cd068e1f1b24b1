"""What hooks do that keeps a run from training, and that may not be meant. Each draws one warning."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from hooklib.backend.wrappers import bare_model, is_module
from hooklib.core.dispatch.calling import Route
from hooklib.core.errors import warn
from hooklib.core.events import EpochStarted, ModelReady

_LONG_STREAK = 100


class SkipStreak:
    """Counts the updates or batches that are skipped in a row."""

    def __init__(self, things: str) -> None:
        self._things = things
        self._length = 0
        self._last = 0
        self._warned = False

    def add(self, number: int, hook: str) -> None:
        self._length = self._length + 1 if number == self._last + 1 else 1
        self._last = number
        if self._length == _LONG_STREAK and not self._warned:
            self._warned = True
            warn(
                f"{_LONG_STREAK} {self._things} in a row were skipped, the last by {hook}. The run goes on, but "
                "while this lasts it learns nothing and reaches no step. If that is not meant, loosen that hook."
            )


class ModeWatch:
    """A model that hooks leave in eval mode is a fault only if it is then trained so, since a loop may switch back."""

    def __init__(self, model: Any) -> None:
        self.model = bare_model(model) if is_module(model) else SimpleNamespace(training=False)
        self.suspicion: str | None = None
        self._warned = False

    def note_switch(self, kind: type, route: Route) -> None:
        if kind not in (ModelReady, EpochStarted) and not self._warned:  # there it is meant
            names = " or ".join(dict.fromkeys(handler.name for handler in route))
            self.suspicion = f"{names} left the model in eval mode at {kind.__name__}"

    def check(self) -> None:
        """Call this when the model is about to be updated."""
        suspicion = self.suspicion
        self.suspicion = None
        if suspicion and not any(module.training for module in self.model.modules()):
            self._warned = True
            warn(
                f"{suspicion}, so it now trains without dropout or batch statistics. "
                "Pipe that hook through evaluating(), which puts the modes back."
            )
