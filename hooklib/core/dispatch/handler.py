"""`Handler`: one thing to call, with all that a run must know about it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from attrs import evolve, field, frozen

from hooklib.core.events import BY_NAME_ONLY, EpochCompleted, OptimizerStepCompleted, Scope, ScopeOpening, TrainingEvent

Trigger = tuple[type[TrainingEvent], ...]
Role = Scope | Literal["wrap_step"]  # of a hook that gives a context for a scope, or a wrapper for the step
Need = type[TrainingEvent] | Role  # what a loop must offer if a handler is ever to run
Call = Callable[[Any], Any]
__tracebackhide__ = True


def title(need: Need) -> str:
    """What users call an event or a role."""
    if isinstance(need, type):
        return need.__name__
    return need if need == "wrap_step" else f"around({need!r})"


@frozen(kw_only=True)
class Routing:
    """When a handler is called, and what it declares."""

    trigger: Trigger = ()
    role: Role | None = None  # in place of a trigger
    optional: bool = False  # a loop that cannot send the trigger may leave the hook out
    priorities: tuple[tuple[type[TrainingEvent], float], ...] = ()  # the last match holds
    runs_after: tuple[str, ...] = ()
    captures: tuple[str, ...] = ()
    metric: str | None = None  # which it watches
    decides: tuple[str, ...] | None = None
    changes_weights: bool = False
    rank_zero_only: bool = False
    counts_epochs: bool = False
    rolls_back: bool = False
    follows_steps: bool = False  # a gate that waits for steps moves it to `OptimizerStepCompleted`
    measures: tuple[str, ...] = ()  # the names of the metrics that it adds

    @property
    def is_placed(self) -> bool:
        """Whether something has said when the hook runs."""
        return bool(self.trigger or self.role)

    def implying(self, *trigger: type[TrainingEvent]) -> Routing:
        """With this trigger, unless the hook is placed already."""
        return self if self.is_placed else evolve(self, trigger=trigger)

    def priority(self, kind: type) -> float:
        return next((n for event, n in reversed(self.priorities) if issubclass(kind, event)), 0)


@frozen(eq=False, kw_only=True)
class Handler:
    """A hook, or one of its `@on` methods, with its pipe applied."""

    name: str
    call: Call
    routing: Routing = Routing()
    source: tuple[str, ...] = ()  # of each step of the pipe
    parameters: Mapping[str, Any] = field(factory=dict)
    gated: bool = True  # whether a pipe's gates reach it. They do not reach set-up and clean-up.
    gates: tuple[Gate, ...] = ()  # the innermost first
    state: Mapping[str, Any] = field(factory=dict)  # by key, what holds the state behind the gates
    gates_in_state: int = 0  # how many of the inner gates that state covers, if the hook saves its pipe itself
    owner_state: Mapping[str, Any] = field(factory=dict)  # likewise, for an object that has only `@on` methods

    @property
    def needs(self) -> tuple[Need, ...]:
        if self.routing.role:
            return (self.routing.role,)
        return self.routing.trigger or (EpochCompleted,)

    @property
    def label(self) -> str:
        """The source, less the trigger, for a list by event."""
        first, *stages = self.source
        return " | ".join([first, *(stage for stage in stages if not stage.startswith(("on(", "around(")))])

    def listens_to(self, kind: type | Role) -> bool:
        """An object that is no event goes to the hooks that are not placed."""
        if isinstance(kind, str) or kind in BY_NAME_ONLY:
            return kind in self.needs
        if not issubclass(kind, TrainingEvent):
            return not self.routing.is_placed
        return any(isinstance(need, type) and issubclass(kind, need) for need in self.needs)

    def rerouted(self, **changes: Any) -> Handler:
        return evolve(self, routing=evolve(self.routing, **changes))

    def implying(self, *trigger: type[TrainingEvent]) -> Handler:
        return evolve(self, routing=self.routing.implying(*trigger))

    def behind(self, gate: Gate) -> Handler:
        moves = gate.waits_for_steps and self.routing.follows_steps
        handler = self.rerouted(trigger=(OptimizerStepCompleted,)) if moves else self
        return evolve(handler, call=gate.guard(self.call), gates=(*self.gates, gate))

    def every_gate(self) -> list[Gate]:
        """The gates in the order in which an event meets them, with those that users' transformers have made."""
        met: list[Gate] = []
        for gate in reversed(self.gates):
            if isinstance(gate, UserGate):
                met += gate.nested
            met.append(gate)
        return met

    def may_run(self, event: TrainingEvent) -> bool:
        """False if the counters alone keep it from being called."""
        for gate in self.every_gate():
            if isinstance(gate, UserGate):
                break  # a user's transformer may act whatever the gates inside it say
            if not gate.may_open(event):
                return False
        return True


class Gate:
    """This one is always open, and only counts the calls that pass."""

    needs_clock = False
    reads_steps = False
    waits_for_steps = False  # and so is no use before there have been some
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

    def sleeps_at(self, step: int) -> bool:
        """True if it knows, without an event, that it is shut after this update. Then none need be built."""
        return False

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
