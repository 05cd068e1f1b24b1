"""What all gates share. A gate stands before a hook, and may hold a call back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hooklib.core.events import TrainingEvent

Call = Callable[[Any], Any]
__tracebackhide__ = True


class Gate:
    """This one is always open, and only counts the calls that pass."""

    needs_clock = False
    reads_steps = False

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}  # by its key in a checkpoint, what holds this gate's state
        self.predicates: list[Any] = []  # the user's own, which all copies of the pipe share
        self.passes = 0
        self.missed: TrainingEvent | None = None  # the event that a final call would get
        self.held_open = False  # for that final call

    def opens(self, event: Any) -> bool:
        return True

    def may_open(self, event: TrainingEvent) -> bool:
        """False if the counters alone keep the gate shut, which they then do on every rank."""
        return True

    def guard(self, call: Call) -> Call:
        """`call`, behind this gate."""

        def guarded(event: Any) -> Any:
            if self.held_open or self.opens(event):
                self.passes += 1
                return call(event)
            return None

        return guarded


class UserGate(Gate):
    """Stands where a user's transformer calls the hook."""

    def __init__(self) -> None:
        super().__init__()
        self.nested: list[Gate] = []  # those that the transformer has put before that call
