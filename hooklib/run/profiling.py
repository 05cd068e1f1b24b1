"""Timing each hook."""

from __future__ import annotations

import time
from typing import Any

from attrs import evolve

from hooklib.core.dispatch import Handler
from hooklib.run.history import History, Timing

__tracebackhide__ = True


def timed(handlers: list[Handler], history: History) -> list[Handler]:
    """The same handlers, adding their calls and seconds to `history.timings` under their names."""

    def with_timer(handler: Handler) -> Handler:
        def call(event: Any) -> Any:
            start = time.perf_counter()
            try:
                return handler.call(event)
            finally:
                timing = history.timings.setdefault(handler.name, Timing())
                timing.calls += 1
                timing.seconds += time.perf_counter() - start

        return evolve(handler, call=call) if all(getattr(k, "_listed", True) for k in handler.trigger) else handler

    return list(map(with_timer, handlers))
