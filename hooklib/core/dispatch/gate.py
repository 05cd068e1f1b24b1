"""What all gates share. A gate stands before a hook, and may hold a call back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hooklib.core.events import ScopeOpening, TrainingEvent

Call = Callable[[Any], Any]
__tracebackhide__ = True


class Gate:
    """This one is always open, and only counts the calls that pass."""

    needs_clock = False
    reads_steps = False
    runs_users_code = False  # and so may be open on one rank and shut on another

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}  # by its key in a checkpoint, what holds this gate's state
        self.predicates: list[Any] = []  # the user's own, which all copies of the pipe share
        self.passes = 0
        self.missed: TrainingEvent | None = None  # the event that a final call would get
        self.held_open = False  # for that final call
        self.failed_at: object = None  # the identity of the last event at which the hook behind it raised

    def opens(self, event: Any) -> bool:
        return True

    def may_open(self, event: TrainingEvent) -> bool:
        """False if the counters alone keep the gate shut, which they then do on every rank."""
        return True

    def in_place_of_epochs(self, needs: Sequence[Any]) -> str | None:
        """If it counts epochs for a hook with these triggers: what to write in a run that has none."""
        return None

    def guard(self, call: Call) -> Call:
        """`call`, behind this gate."""

        def guarded(event: Any) -> Any:
            if not (self.held_open or self.opens(event)):
                return None
            self.passes += 1
            try:
                return call(event)
            except BaseException:
                self.failed_at = getattr(event, "identity", None)
                raise

        return guarded


class UserGate(Gate):
    """Stands where a user's transformer calls the hook."""

    runs_users_code = True

    def __init__(self) -> None:
        super().__init__()
        self.nested: list[Gate] = []  # those that the transformer has put before that call


@contextmanager
def held_open(gates: Sequence[Gate]) -> Iterator[None]:
    """A context in which these gates let an event pass without seeing it."""
    for gate in gates:
        gate.held_open = True
    try:
        yield
    finally:
        for gate in gates:
            gate.held_open = False


def opening_of(event: Any) -> list[Any] | None:
    """Which epoch, batch or validation an `around` hook is asked for. After an interrupt, that one is opened again."""
    if not isinstance(event, ScopeOpening) or event.identity is None or event.scope == "run":
        return None
    return [event.scope, event.epoch, 0 if event.scope == "epoch" else event.identity.global_batch_step]
