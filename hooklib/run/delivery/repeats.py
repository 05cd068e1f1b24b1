"""Some events come twice for one batch or epoch. What hooks decide there counts once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hooklib.core import events as e
from hooklib.core.directives import TrainingDirective, actions
from hooklib.core.dispatch.calling import Route, Verdict
from hooklib.core.hooks.state import gate_states, load_gate_states

_ENDS_THE_FIT = {"save_tags", "save_best", "stop_after_step"}


class Repeats:
    def __init__(self) -> None:
        self._batch = 0
        self._given: list[tuple[type, str, TrainingDirective]] = []  # in the passes over that batch
        self._held_back: set[str] = set()  # the names of the hooks, at an epoch that is cut short

    def due(self, event: e.TrainingEvent, verdicts: list[Verdict]) -> list[Verdict]:
        """Those of the verdicts that are to be carried out now."""
        if isinstance(event, e.EpochCompleted) and event.cut_short:
            return self._before_the_true_end(verdicts)
        if isinstance(event, e.ForwardCompleted | e.LossComputed) and event.access.host == "Trainer":
            return self._new_in_this_batch(event, verdicts)
        return verdicts

    def forget(self) -> None:
        self._given = []

    @contextmanager
    def cutting_short(self, route: Route) -> Iterator[None]:
        """Gates do not count this end, since the true one may follow. `once` does, if the hook has acted."""
        before = {handler: gate_states([handler]) for handler in route}
        self._held_back = set()
        yield
        for handler, states in before.items():
            if handler.name in self._held_back or not any("once" in gate.state for gate in handler.gates):
                load_gate_states([handler], states)

    def _before_the_true_end(self, verdicts: list[Verdict]) -> list[Verdict]:
        """No update follows in this `fit`, and a later one gets the rest at the epoch's true end."""
        due = []
        for handler, directive in verdicts:
            now = {name: getattr(directive, name) for name in _ENDS_THE_FIT.intersection(actions(directive))}
            if len(now) == len(actions(directive)):
                due.append(Verdict(handler, directive))
                continue
            self._held_back.add(handler.name)
            if now:
                due.append(Verdict(handler, TrainingDirective(**now, reason=directive.reason)))
        return due

    def _new_in_this_batch(self, event: e.TrainingEvent, verdicts: list[Verdict]) -> list[Verdict]:
        assert event.identity
        if event.identity.global_batch_step != self._batch:
            self._batch = event.identity.global_batch_step
            self._given = []
        new = [one for one in verdicts if (type(event), one.handler.name, one.directive) not in self._given]
        self._given += [(type(event), handler.name, directive) for handler, directive in new]
        return new
