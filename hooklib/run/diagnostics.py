"""Noticing hooks that keep a run from training as meant."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

from hooklib.backend.models import depends_on_its_mode
from hooklib.backend.wrappers import bare_model, is_module
from hooklib.core.dispatch.calling import Route
from hooklib.core.dispatch.table import Routes
from hooklib.core.errors import RefusedError, warn
from hooklib.core.events import EpochStarted, ModelReady
from hooklib.run.host import waits_for_epochs
from hooklib.run.state import Position, RunState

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

    def suspect(self, kind: type, route: Route) -> None:
        if kind not in (ModelReady, EpochStarted):  # there it is meant
            names = " or ".join(dict.fromkeys(handler.name for handler in route))
            self.suspicion = f"{names} left the model in eval mode at {kind.__name__}"

    def check(self) -> None:
        """Call this when the model is about to be updated."""
        suspicion = self.suspicion
        self.suspicion = None
        if (
            suspicion
            and not any(module.training for module in self.model.modules())
            and depends_on_its_mode(self.model)
        ):
            raise RefusedError(
                f"{suspicion}, so it would train without dropout or batch statistics. "
                "Pipe that hook through evaluating(), which puts the modes back."
            )


class EpochWatch:
    """A limit in steps may end a run inside its first epoch. This tells of the hooks that are still waiting."""

    def __init__(self, routes: Routes, state: RunState) -> None:
        self._routes = routes
        self._state = state
        self._is_in_doubt = False

    def expect(self, max_steps: int | None, steps_per_epoch: float | None) -> None:
        """`max_steps` is the run's limit, if it has no other."""
        self._is_in_doubt = max_steps is not None and (steps_per_epoch or math.inf) > max_steps

    def warn_if_overdue(self) -> None:
        if not self._is_in_doubt or self._state.position.epoch != 1 or len(self._state.history) < 2:
            return
        self._is_in_doubt = False
        waiting = [waits_for_epochs(handler, "no epoch has ended so far") for handler in self._routes.handlers]
        for message in dict.fromkeys(filter(None, waiting)):
            warn(message)


class RepeatedEpoch:
    """A plain loop that is resumed inside an epoch starts that again, unless it skips the batches that are done.

    Which it does shows in the number of updates that the epoch comes to, beside that of another.
    """

    def __init__(self, position: Position) -> None:
        self._position = position
        self._epoch = position.epoch
        self._done = position.step - position.epoch_began_at
        self._usual = position.epoch_began_at / (position.epoch - 1) if position.epoch > 1 else None
        self._length: int | None = None
        self._is_decided = False

    def after_epoch(self) -> None:
        length = self._position.step - self._position.epoch_began_at
        if self._length is None:
            self._length = length
        elif self._usual is None:
            self._usual = length
        if self._usual is not None:
            self._decide(is_repeated=abs(self._length - self._usual) >= self._done / 2)

    def at_the_end(self) -> None:
        """With no other epoch to go by, only too few updates prove that it has skipped."""
        if self._length is not None:
            self._decide(is_repeated=self._length >= 2 * self._done)

    def _decide(self, is_repeated: bool) -> None:
        if is_repeated and not self._is_decided:
            warn(
                f"The run was saved inside epoch {self._epoch}, which starts again from its first batch unless your "
                "loop skips those that are done, so the resume is not exact. Go through the data with run.batches."
            )
        self._is_decided = True
