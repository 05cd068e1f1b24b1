"""Timing each hook."""

from __future__ import annotations

import time
from typing import Any

from attrs import evolve

from hooklib.core.dispatch.handler import Handler
from hooklib.core.events import SET_UP_EVENTS
from hooklib.run.history.history import History, Timing

__tracebackhide__ = True


def timed(handler: Handler, history: History) -> Handler:
    """The same handler, adding its calls and seconds to `history.timings` under its name."""
    if any(need in SET_UP_EVENTS for need in handler.needs):
        return handler

    def call(event: Any) -> Any:
        start = time.perf_counter()
        try:
            return handler.call(event)
        finally:
            timing = history.timings.setdefault(handler.name, Timing())
            timing.calls += 1
            timing.seconds += time.perf_counter() - start

    return evolve(handler, call=call)
