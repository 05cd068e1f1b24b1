"""How far a recorded run gets under each of several candidates."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from hooklib.core import events as e
from hooklib.core.dispatch.calling import HookDirective, Route, dispatch, route
from hooklib.core.hooks.handlers import handlers
from hooklib.core.hooks.hook import TrainerHook
from hooklib.core.hooks.state import state_of
from hooklib.core.transformers.routing import on, priority
from hooklib.run.history.history import History
from hooklib.run.replay import replay_history

_PLAYED = (e.ModelReady, e.MetricsKnown, e.EpochStarted, e.MetricsReported, e.EpochCompleted)


class Trial(NamedTuple):
    rows: int  # how many rows with metrics were played
    notes: list[str]


class Candidates:
    """Those that can only stop a run cannot affect one another, so they share one replay, which none of them ends.

    On the first run each has a replay of its own, which refuses what a replay cannot do.
    """

    def __init__(self, hooks: Mapping[Any, list[TrainerHook]]) -> None:
        self._hooks = hooks
        self._stoppers = {name: candidate for name, candidate in hooks.items() if all(map(_only_stops, candidate))}
        self._are_checked = False

    def try_on(self, history: History, is_own: bool) -> dict[Any, Trial]:
        trials = _together(self._stoppers, history, is_own) if self._are_checked and self._stoppers else {}
        self._are_checked = True
        return {
            name: trials.get(name) or _alone(name, candidate, history, is_own)
            for name, candidate in self._hooks.items()
        }


def _only_stops(hook: TrainerHook) -> bool:
    routings = [handler.routing for handler in handlers(hook) if handler.gated]
    return bool(routings) and all(
        routing.decides == ("stop_after_step",) and not routing.measures for routing in routings
    )


def _alone(name: Any, hooks: list[TrainerHook], history: History, is_own: bool) -> Trial:
    rows: list[Any] = []
    counter = (lambda event: rows.append(event.row)) | on(e.MetricsReported) | priority(-math.inf)
    try:
        notes = replay_history([counter, *hooks], history, is_own).notes
    except Exception as error:
        error.add_note(f"in the candidate {name!r}")
        raise
    return Trial(len(rows), notes)


def _together(stoppers: Mapping[Any, list[TrainerHook]], history: History, is_own: bool) -> dict[Any, Trial]:
    running = {name: _routes(hooks) for name, hooks in stoppers.items()}
    stopped_at: dict[Any, int] = {}
    played = 0

    def play(event: e.TrainingEvent) -> None:
        nonlocal played
        played += isinstance(event, e.MetricsReported)
        for name, routes in list(running.items()):
            if (own := routes[type(event)]) and _stops(name, own, event):
                stopped_at[name] = played
                del running[name]

    replay_history([play | on(*_PLAYED)], history, is_own)
    return {name: Trial(stopped_at.get(name, played), []) for name in stoppers}


def _routes(hooks: list[TrainerHook]) -> dict[type, Route]:
    """Of fresh copies."""
    copies = [handler for hook in copy.deepcopy(hooks) for handler in handlers(hook)]
    state_of(copies).reset()
    return {kind: route(copies, kind) for kind in _PLAYED}


def _stops(name: Any, own: Route, event: e.TrainingEvent) -> bool:
    directives: list[HookDirective] = []
    try:
        dispatch(own, event, directives)
    except Exception as error:
        error.add_note(f"in the candidate {name!r}")
        raise
    return bool(directives) and any(decided.directive.stop_after_step for decided in directives)
