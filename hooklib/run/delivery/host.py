"""What a loop can send and carry out, and the refusal of hooks that need more."""

from __future__ import annotations

from collections.abc import Mapping

from attrs import evolve, field, frozen

from hooklib.core import checks
from hooklib.core import events as e
from hooklib.core.access import StepIdentity, TrainingAccess
from hooklib.core.directives import ACTIONS, actions_on
from hooklib.core.dispatch.handler import Handler, Need, Trigger, title
from hooklib.core.metric_names import is_among
from hooklib.run.rates.optimizers import Optimizers

Lacks = Mapping[object, str]  # by event, role or directive field: why a loop cannot offer it, and what to do
NO_FOLDER: Lacks = dict.fromkeys(
    ["save_tags", "save_best", *e.CHECKPOINT_EVENTS], "it has nowhere to save: pass checkpoint_dir=..."
)

_ALWAYS: tuple[Need, ...] = (
    *(e.ModelReady, e.EpochStarted, *e.CLOSING_EVENTS, e.RunCompleted),
    *e.BY_NAME_ONLY,
    *("run", "epoch"),
)
_START = e.ModelReady(TrainingAccess(), StepIdentity())


@frozen
class Host:
    """A loop, as far as hooks need to know it."""

    name: str
    sends: tuple[Need, ...] = ()  # beyond what every run sends
    obeys: Mapping[str, Trigger] = field(factory=dict)  # directives about batches, each with the events it can follow
    lacks: Lacks = field(factory=dict)
    advice: str = ""  # for any other event
    clips_first: bool = False  # before the optimizer events
    reports: tuple[str, ...] = ()  # metrics that it is known to report by itself
    only_journals: bool = False  # saves, snapshots and rollbacks
    has_unseen_replicas: bool = False  # whether the model is in DDP, and the run is this rank's alone
    schedule_per_step: bool = False

    def can_send(self, need: Need) -> bool:
        if need in self.lacks:
            return False
        offered = (*_ALWAYS, *self.sends)
        if need in offered:
            return True
        return isinstance(need, type) and any(isinstance(own, type) and issubclass(own, need) for own in offered)

    def without(self, lacks: Lacks) -> Host:
        return evolve(self, lacks={**lacks, **self.lacks})

    def limited_by(self, optimizers: Optimizers, has_model: bool) -> Host:
        """This host, less what these optimizers, or the lack of a torch model, rule out."""
        obstacles = {action: optimizers.obstacle(action) for action in actions_on("rates", "update")}
        lacks: dict[object, str] = {action: why for action, why in obstacles.items() if why}
        if why := optimizers.why_updates_are_unseen():
            lacks |= dict.fromkeys(e.OPTIMIZER_EVENTS, why)
        if not (has_model and optimizers.first) and not self.only_journals:
            lacks |= dict.fromkeys(actions_on("weights"), "that needs a torch model and optimizer: pass both")
        return evolve(self.without(lacks), schedule_per_step=any(rates.per_step for rates in optimizers))

    def admits(self, handler: Handler) -> bool:
        """Whether the handler will run here. One that could never do its work is an error, unless it is optional."""
        needs = handler.needs
        missing = [need for need in needs if not self.can_send(need)]
        measures = handler.routing.measures
        is_reported = bool(measures) and all(is_among(name, self.reports) for name in measures)
        if missing and not handler.routing.optional and not is_reported:
            why = self.lacks.get(missing[0], self.advice).replace("EVENT", title(missing[0]))
            raise ValueError(f"{handler.name} needs {title(missing[0])}, which {self.name} never sends: {why}.")
        if len(missing) == len(needs):
            return needs == ("validation",)  # which `evaluating` opens in any loop
        if needs == (e.ModelReady,) and not handler.may_run(_START):
            raise ValueError(
                f"{' | '.join(handler.source)} can never run: it acts at ModelReady, before the first epoch. "
                "Give it a later trigger, as in hook | on(EpochStarted)."
            )
        for action in handler.routing.decides or ():
            checks.choice(f"An entry of {handler.name}.decides", action, ACTIONS)
            for need in needs:
                if isinstance(need, type):
                    self.check(handler.name, action, need)
        return True

    def check(self, hook: str, action: str, kind: type[e.TrainingEvent]) -> None:
        """Refuse an action that comes too late, or that this loop cannot carry out."""
        if kind in e.SET_UP_EVENTS:
            raise ValueError(f"{hook} asks for {action} at {kind.__name__}, which takes no directive. Use ModelReady.")
        if kind is e.WeightsNeeded and action not in (*actions_on("weights", "rates"), "stop_after_step"):
            raise ValueError(f"{hook} asks for {action} at WeightsNeeded, which is for rollbacks, rates and stops.")
        in_time = ACTIONS[action].events
        if action == "skip_scheduler_step" and self.schedule_per_step:
            in_time = ACTIONS["skip_optimizer_step"].events
        if kind in e.EVENTS and kind not in in_time:
            raise ValueError(
                f"{hook} asks for {action} at {kind.__name__}, which is too late to act. "
                f"Trigger it no later than {in_time[-1].__name__}, as in hook | on({in_time[-1].__name__})."
            )
        why = self.lacks.get(action)
        if why is None and ACTIONS[action].kind == "batches" and not issubclass(kind, self.obeys.get(action, ())):
            why = f"it has no say over the batches at {kind.__name__}"
        if why is not None:
            raise ValueError(f"{hook} asks for {action}, which {self.name} cannot carry out: {why}.")
