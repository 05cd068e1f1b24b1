"""Which events a loop of the user's own sends. That shows only once it runs."""

from __future__ import annotations

from attrs import evolve

from hooklib.core import events as e
from hooklib.core.directives import actions_on
from hooklib.core.dispatch.handler import Need, title
from hooklib.core.errors import RefusedError, warn
from hooklib.core.metric_names import is_validation
from hooklib.run.host import EPOCHS, Lacks, OwnHost, without
from hooklib.run.lifecycle import Lifecycle

Kinds = tuple[type[e.TrainingEvent], ...]
_EMITTABLE = (*e.PASS_EVENTS, e.BatchCompleted, e.ValidationCompleted)
_OF_THE_VERBS = (e.BatchPrepared, e.LossComputed, e.BatchCompleted)  # which `run.batches` and `run.loss` send
_EMIT = "declare it with attach(..., emits=[EVENT]), and send it with run.emit"
_USE_THE_VERBS = f"go through the data with run.batches, and pass each loss through run.loss. Or {_EMIT}"
__tracebackhide__ = True


def host_of_a_loop(emits: Kinds) -> OwnHost:
    """What the loop may turn out to send and obey."""
    for kind in emits:
        if not (isinstance(kind, type) and issubclass(kind, e.TrainingEvent)):
            raise TypeError(f"emits lists event classes, such as hooklib.LossComputed, not {kind!r}.")
        if kind in (*e.EVENTS, *e.BY_NAME_ONLY) and kind not in _EMITTABLE:
            raise ValueError(f"The run sends {kind.__name__} itself. Leave it out of emits.")
    return OwnHost(
        "your loop",
        sends=(*e.OPTIMIZER_EVENTS, *e.CHECKPOINT_EVENTS, "validation", *_OF_THE_VERBS, *emits),
        steers_batches=_steered(emits, has_batches=True),
        lacks=dict.fromkeys(["batch", "wrap_step"], "only Trainer runs the batches itself"),
        advice=_EMIT,
    )


def _steered(emits: Kinds, has_batches: bool) -> dict[str, Kinds]:
    steered: dict[str, Kinds] = dict.fromkeys(actions_on("batches"), emits)
    if has_batches:
        return steered | {"skip_batch": (e.BatchPrepared, *emits), "end_epoch": (e.TrainingEvent,)}
    return steered | {"end_epoch": (e.EpochStarted, *emits)}


class LoopEvents:
    def __init__(self, run: Lifecycle, emits: Kinds) -> None:
        self.emits = emits
        self.emitted: set[Need] = set()
        self.is_checked = False
        self._run = run
        self._host = run.sender.given_host  # with all that the loop may send
        self._lacks: Lacks = {}  # of the loop in hand
        self._seen: set[Need] = set()

    def add(self, *kinds: type[e.TrainingEvent]) -> None:
        """The loop uses a verb that sends these."""
        if not self._seen.issuperset(kinds):
            self._seen.update(kinds)
            if self.is_checked:
                self._tell_the_run(is_known=True)

    def begin(self, no_epochs: str | None) -> None:
        """A loop is about to start. `no_epochs` says why the whole of it is one, if it is."""
        self._lacks = {EPOCHS: no_epochs} if no_epochs else {}
        self._tell_the_run(self.is_checked)
        self._admit_all()
        self.check_steps_are_counted()

    def forget_the_loop(self) -> None:
        """The next may be of another kind."""
        self._lacks = {}
        self._tell_the_run(self.is_checked)

    def check(self) -> None:
        """The loop has shown what it sends, so a hook that needs more is refused."""
        if not self.is_checked:
            self._tell_the_run(is_known=True)
            self._admit_all()
            self.is_checked = True

    def check_steps_are_counted(self) -> None:
        for handler in () if self._run.access.counts_steps else self._run.wants.handlers:
            if any(gate.reads_steps for gate in handler.every_gate()):
                raise RefusedError(
                    f"A gate of {handler.name} counts steps, but this run sees none. Pass optimizer=, or count epochs."
                )

    def warn_of_idle_hooks(self, was_resumed: bool) -> None:
        run = self._run
        if run.stopped or not run.position.epoch:
            return
        unsent = self._unsent(was_resumed)
        for handler in run.wants.handlers:
            if not handler.routing.optional and unsent.issuperset(handler.needs):
                warn(f"{handler.name} never ran: this loop never sent {title(handler.needs[0])}.")

    def _admit_all(self) -> None:
        for handler in self._run.wants.handlers:
            if handler.name != "padding":
                self._run.sender.admits(handler)

    def _tell_the_run(self, is_known: bool) -> None:
        """Once it `is_known` which verbs the loop uses, it lacks the events of the others."""
        host = self._host
        if not isinstance(host, OwnHost):
            return
        if is_known:
            unseen = [kind for kind in _OF_THE_VERBS if kind not in self._seen and kind not in self.emits]
            host = evolve(host, steers_batches=_steered(self.emits, e.BatchPrepared in self._seen))
            host = without(host, dict.fromkeys(unseen, _USE_THE_VERBS))
        self._run.sender.use_host(without(host, self._lacks))

    def _unsent(self, was_resumed: bool) -> set[Need]:
        """What the loop could have sent, and has not."""
        run = self._run
        unsent: set[Need] = set()
        if not was_resumed:  # a checkpoint does not say which of these there have been
            unsent.update(self.emits)
            if not run.sender.has_opened("validation"):
                unsent.add("validation")
        elif not run.position.global_batch_step:
            unsent.update(kind for kind in self.emits if kind in e.STEP_EVENTS)
        if not run.position.attempts:
            unsent.update(e.OPTIMIZER_EVENTS)
        if not run.history.rows:
            unsent.add(e.MetricsReported)
        if not any(map(is_validation, run.state.metrics)):
            unsent.add(e.ValidationCompleted)
        return unsent - self.emitted
