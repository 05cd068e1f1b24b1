"""What a loop can send and carry out, and the refusal of hooks that need more."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

from attrs import evolve, field, frozen

from hooklib.core import checks
from hooklib.core import events as e
from hooklib.core.access import StepIdentity, TrainingAccess
from hooklib.core.directives import ACTIONS, actions_on
from hooklib.core.dispatch.handler import Handler, Need, Trigger, title
from hooklib.core.errors import RefusedError
from hooklib.core.metric_names import is_among
from hooklib.run.optimizers import Optimizers

Lacks = Mapping[object, str]  # by event, role or directive field: why a loop cannot offer it, and what to do
H = TypeVar("H", bound="Host")
NO_WAY = "it offers no way to. Leave this hook out, or use hooklib.Trainer"
NO_FOLDER: Lacks = dict.fromkeys(
    ["save_tags", "save_best", *e.CHECKPOINT_EVENTS], "it has nowhere to save: pass checkpoint_dir=..."
)

EPOCHS = "epochs"  # among what a loop lacks, if the whole run is one
ON_AN_ITERATOR = "on an iterator the whole run is one epoch"
_ALWAYS: tuple[Need, ...] = (
    *(e.ModelReady, e.EpochStarted, *e.CLOSING_EVENTS, e.RunCompleted),
    *e.BY_NAME_ONLY,
    *("run", "epoch"),
)
_UPDATE_DIRECTIVES = ("skip_optimizer_step", "gradient_clip_norm", "disable_gradient_clipping", *actions_on("weights"))
_OPTIONAL_EVENTS = (*e.OPTIMIZER_EVENTS, e.BatchCompleted, *e.CHECKPOINT_EVENTS, "validation")
_OPTIONAL_DIRECTIVES = ("stop_after_step", "save_tags", "save_best", "end_epoch", *_UPDATE_DIRECTIVES)
_START = e.ModelReady(TrainingAccess(), StepIdentity())


def _listed(values: Iterable[Any]) -> tuple[Any, ...]:
    return (values,) if isinstance(values, str) else tuple(values)


@frozen
class Host:
    """What a framework can do for hooks. One that needs more is refused by name when training starts.

    Every host has the events of the run, of epochs and of rows. Rates can be changed if the `Bridge` can reach them.

    Args:
        name: What messages and `event.access.host` call it.
        sends: Further events: any of `Host.UPDATE_EVENTS`, `BatchCompleted`, `CheckpointSaving` and
            `CheckpointSaved`, and "validation" if the adapter opens that scope.
        obeys: Fields of a directive: "stop_after_step", "save_tags", "save_best", "end_epoch", and for a torch
            optimizer `Host.UPDATE_DIRECTIVES`, which are skips, clips and rollbacks.
        lacks: For an event or a field that it cannot offer, why, and what to do. This wins over the two above.
        clips_first: Whether it clips the gradients before the optimizer's step.
        reports: The metrics that it reports by itself and that a built-in measure would add too.

    >>> Host("my framework", sends=[hl.BatchCompleted]).obeys
    ('stop_after_step',)
    """

    UPDATE_EVENTS: ClassVar[tuple[type[e.TrainingEvent], ...]] = e.OPTIMIZER_EVENTS
    UPDATE_DIRECTIVES: ClassVar[tuple[str, ...]] = _UPDATE_DIRECTIVES

    name: str
    sends: tuple[Any, ...] = field(default=(), converter=_listed, kw_only=True)
    obeys: tuple[str, ...] = field(default=("stop_after_step",), converter=_listed, kw_only=True)
    lacks: Mapping[Any, str] = field(factory=dict, kw_only=True)
    clips_first: bool = field(default=False, kw_only=True)
    reports: tuple[str, ...] = field(default=(), converter=_listed, kw_only=True)

    def __attrs_post_init__(self) -> None:
        for action in self.obeys:
            checks.choice("An entry of obeys", action, _OPTIONAL_DIRECTIVES)
        for kind in self.sends:
            if kind not in _OPTIONAL_EVENTS:
                names = ", ".join(getattr(option, "__name__", repr(option)) for option in _OPTIONAL_EVENTS)
                raise ValueError(f"sends cannot list {kind!r}. Choose from: {names}.")

    def _advice(self) -> str:
        """For an event that it does not send."""
        return "it keeps the step to itself. Use hooklib.Trainer for this hook"

    def _steers_batches_at(self, action: str) -> Trigger:
        """The events at which it obeys this directive about batches."""
        return (*e.OPTIMIZER_EVENTS, e.BatchCompleted) if action in self.obeys else ()


@frozen(kw_only=True)
class OwnHost(Host):
    """One of hooklib's own loops. It may send any event, and obeys all that it does not lack."""

    obeys: tuple[str, ...] = _OPTIONAL_DIRECTIVES
    advice: str = ""
    steers_batches: Mapping[str, Trigger] = field(factory=dict)
    only_journals: bool = False  # saves, snapshots and rollbacks

    def __attrs_post_init__(self) -> None:
        """Nothing is out of its reach."""

    def _advice(self) -> str:
        return self.advice

    def _steers_batches_at(self, action: str) -> Trigger:
        return self.steers_batches.get(action, ())


def only_journals(host: Host) -> bool:
    return isinstance(host, OwnHost) and host.only_journals


def can_send(host: Host, need: Need) -> bool:
    if need in host.lacks:
        return False
    offered = (*_ALWAYS, *host.sends)
    if need in offered:
        return True
    return isinstance(need, type) and any(isinstance(kind, type) and issubclass(kind, need) for kind in offered)


def without(host: H, lacks: Lacks) -> H:
    """The reasons that the host gives itself come first."""
    return evolve(host, lacks={**lacks, **host.lacks})


def limited_by(host: Host, optimizers: Optimizers, has_model: bool) -> Host:
    """The host with all that it lacks spelled out, and what these optimizers, or the lack of a model, rule out."""
    obstacles = {action: optimizers.obstacle(action) for action in actions_on("rates", "update")}
    lacks: dict[object, str] = {action: why for action, why in obstacles.items() if why}
    if why := optimizers.why_updates_are_unseen():
        lacks |= dict.fromkeys(e.OPTIMIZER_EVENTS, why)
    if not (has_model and optimizers.first) and not only_journals(host):
        lacks |= dict.fromkeys(actions_on("weights"), "that needs a torch model and optimizer: pass both")
    if host.clips_first:
        lacks["disable_gradient_clipping"] = "it clips first. Turn its own clipping off"
    lacks |= {action: NO_WAY for action in _OPTIONAL_DIRECTIVES if action not in host.obeys}
    return without(host, lacks)


def admits(host: Host, handler: Handler, optimizers: Optimizers) -> bool:
    """Whether the handler will run here. One that could never do its work is an error, unless it is optional."""
    needs = handler.needs
    missing = [need for need in needs if not can_send(host, need)]
    measures = handler.routing.measures
    is_reported = bool(measures) and all(is_among(name, host.reports) for name in measures)
    if missing and not handler.routing.optional and not is_reported:
        why = host.lacks.get(missing[0], host._advice()).replace("EVENT", title(missing[0]))
        raise ValueError(f"{handler.name} needs {title(missing[0])}, which {host.name} never sends: {why}.")
    if len(missing) == len(needs):
        return needs == ("validation",)  # which `evaluating` opens in any loop
    if needs == (e.ModelReady,) and not handler.may_run(_START):
        raise ValueError(
            f"{' | '.join(handler.source)} can never run: it acts at ModelReady, before the first epoch. "
            "Give it a later trigger, as in hook | on(EpochStarted)."
        )
    if EPOCHS in host.lacks and (problem := waits_for_epochs(handler, host.lacks[EPOCHS])):
        raise ValueError(problem)
    for action in handler.routing.decides or ():
        checks.choice(f"An entry of {handler.name}.decides", action, ACTIONS)
        for need in needs:
            if isinstance(need, type):
                check_action(host, handler.name, action, need, optimizers)
    return True


def waits_for_epochs(handler: Handler, but: str) -> str | None:
    """If the hook does: what it waits for, `but` this, and the pipe that it needs."""
    hook = " | ".join(handler.source)
    gates = handler.every_gate()
    by_steps = "For each row, add | on(MetricsReported). For every n updates, write call_every(n, unit='step')."
    if not handler.routing.is_placed:
        return f"{hook} runs at an epoch's end, but {but}. {by_steps}"
    for gate in gates:
        if pipe := gate.in_place_of_epochs(handler.needs):
            return f"{hook} counts epochs, but {but}. {pipe}"
    if handler.routing.counts_epochs:
        return f"{hook} counts epochs, but {but}. Gate a hook with after(step=...) or call_every(n, unit='step')."
    if {*handler.needs} <= {e.EpochStarted, e.EpochCompleted} and any(gate.waits_for_steps for gate in gates):
        return f"{hook} looks at the step only between epochs, but {but}. Trigger it on(OptimizerStepCompleted)."
    return None


def check_action(host: Host, hook: str, action: str, kind: type[e.TrainingEvent], optimizers: Optimizers) -> None:
    """Refuse an action that comes too late, or that this loop cannot carry out."""
    if kind in e.SET_UP_EVENTS:
        raise ValueError(f"{hook} asks for {action} at {kind.__name__}, which takes no directive. Use ModelReady.")
    if kind is e.WeightsNeeded and action not in (*actions_on("weights", "rates"), "stop_after_step"):
        raise ValueError(f"{hook} asks for {action} at WeightsNeeded, which is for rollbacks, rates and stops.")
    in_time = ACTIONS[action].events
    if action == "skip_scheduler_step" and any(rates.per_step for rates in optimizers):
        in_time = ACTIONS["skip_optimizer_step"].events
    if kind in e.EVENTS and kind not in in_time:
        raise RefusedError(
            f"{hook} asks for {action} at {kind.__name__}, which is too late to act. "
            f"Trigger it no later than {in_time[-1].__name__}, as in hook | on({in_time[-1].__name__})."
        )
    why = host.lacks.get(action)
    if why is None and ACTIONS[action].kind == "batches" and not issubclass(kind, host._steers_batches_at(action)):
        why = f"it has no say over the batches at {kind.__name__}"
    if why is not None:
        raise RefusedError(f"{hook} asks for {action}, which {host.name} cannot carry out: {why}.")
