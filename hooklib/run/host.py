"""What a loop can send and carry out, and the refusal of hooks that need more."""

from __future__ import annotations

from collections.abc import Mapping

from attrs import evolve, field, frozen

from hooklib.core import checks
from hooklib.core import events as e
from hooklib.core import questions as q
from hooklib.core.directives import ACTIONS
from hooklib.core.dispatch import Handler
from hooklib.core.gates import may_open
from hooklib.core.routing import Trigger

EPOCH_EVENTS: Trigger = (e.ModelReady, e.EpochStarted, *e.CLOSING_EVENTS, e.RunCompleted)
_ALWAYS: Trigger = (*EPOCH_EVENTS, q.RunScope, q.EpochScope, q.MetricsKnown, q.RunResumed)
_START = e.ModelReady(e.TrainingAccess(), e.StepIdentity())
RATE_ACTIONS = (
    "parameter_group_updates", "scheduler_state_updates", "schedule", "lr_scales", "restart_schedule",
)  # fmt: skip
UPDATE_ACTIONS = ("gradient_clip_norm", "disable_gradient_clipping", "skip_optimizer_step", "skip_scheduler_step")
LOOP_ACTIONS = ("skip_batch", "end_epoch", "defer_step")
NO_FOLDER: Mapping[object, str] = dict.fromkeys(
    ["save_tags", *e.CHECKPOINT_EVENTS], "it has nowhere to save: pass checkpoint_dir=..."
)


def _up_to(last: type[e.TrainingEvent]) -> Trigger:
    return e.EVENTS[: e.EVENTS.index(last) + 1]


# The events at which each field can still act. The others can at any event.
_IN_TIME: dict[str, Trigger] = {
    "skip_batch": (e.BatchPrepared, e.ForwardCompleted, e.LossComputed),
    "defer_step": e.PASS_EVENTS,
    "gradient_clip_norm": _up_to(e.GradientsUnscaled),
    "disable_gradient_clipping": _up_to(e.GradientsUnscaled),
    "skip_optimizer_step": _up_to(e.OptimizerStepStarting),
    "skip_scheduler_step": _up_to(e.EpochCompleted),
    "end_epoch": _up_to(e.MetricsReported)[1:],
    "stop_after_step": _up_to(e.CheckpointSaved),
    "save_tags": (*_up_to(e.EpochCompleted), e.RunCompleted),
}


@frozen
class Host:
    """A loop, as far as hooks need to know it."""

    name: str
    sends: Trigger = ()  # beyond what every run sends
    obeys: Mapping[str, Trigger] = field(factory=dict)  # the loop actions, each with the events it can follow
    lacks: Mapping[object, str] = field(factory=dict)  # by event or field: why not, and what to do
    advice: str = ""  # for any other event
    schedule_per_step: bool = False

    def can_send(self, kind: type[e.TrainingEvent]) -> bool:
        if kind in self.lacks:
            return False
        known = (*_ALWAYS, *self.sends)
        return kind in known or (not kind._asks and any(issubclass(own, kind) for own in known))

    def without(self, lacks: Mapping[object, str]) -> Host:
        return evolve(self, lacks={**lacks, **self.lacks})

    def admit(self, handlers: list[Handler]) -> list[Handler]:
        """The handlers that will run here. One that could never do its work is an error."""
        admitted = []
        for handler in handlers:
            missing = [kind for kind in handler.trigger if not self.can_send(kind)]
            if missing and not handler.routing.optional:
                why = self.lacks.get(missing[0], self.advice).replace("EVENT", missing[0].__name__)
                raise ValueError(f"{handler.name} needs {q.title(missing[0])}, which {self.name} never sends: {why}.")
            if missing and len(missing) == len(handler.trigger):
                continue
            if handler.trigger == (e.ModelReady,) and not may_open(handler.hook, _START):
                raise ValueError(
                    f"{handler.hook!r} can never run: it acts at ModelReady, before the first epoch. "
                    "Give it a later trigger, as in hook | on(EpochStarted)."
                )
            for action in handler.routing.decides or ():
                checks.choice(f"An entry of {handler.name}.decides", action, ACTIONS)
                for kind in handler.trigger:
                    self.check(handler.name, action, kind)
            admitted.append(handler)
        return admitted

    def check(self, hook: str, action: str, kind: type[e.TrainingEvent]) -> None:
        """Refuse an action that comes too late, or that this loop cannot carry out."""
        in_time = _IN_TIME.get(action, e.EVENTS)
        if action == "skip_scheduler_step" and self.schedule_per_step:
            in_time = _IN_TIME["skip_optimizer_step"]
        if kind in e.EVENTS and kind not in in_time:
            raise ValueError(
                f"{hook} asks for {action} at {kind.__name__}, which is too late to act. "
                f"Trigger it no later than {in_time[-1].__name__}, as in hook | on({in_time[-1].__name__})."
            )
        why = self.lacks.get(action)
        if why is None and action in LOOP_ACTIONS and not issubclass(kind, self.obeys.get(action, ())):
            why = f"it has no say over the batches at {kind.__name__}"
        if why is not None:
            raise ValueError(f"{hook} asks for {action}, which {self.name} cannot carry out: {why}.")
