"""The journal: who decided what, when and why."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attrs import asdict, evolve, frozen

from hooklib.backend import trees
from hooklib.core.directives import TrainingDirective, actions, keywords, phrases
from hooklib.schedules import stored

# How many entries a hook gets for one kind of directive inside steps, before the last stands for the rest:
_ENTRIES = 100
_ENTRIES_IF_ON_EVERY_STEP = 5
_ENTRIES_OF_SNAPSHOTS = 1  # wherever they are asked for


@frozen
class Decision:
    """An entry of the journal.

    Args:
        epoch: The epoch in which the hook decided.
        step: How many updates had been applied by then.
        hook: The hook's name.
        directive: What it returned.
        reason: Why, and what that did to the rates.
        count: How many like directives the entry stands for.
        last_step: The step of the last of them, if there are several.

    >>> print(hl.replay([hl.ReduceLROnPlateau(factor=0.5)], {"val_loss": [1, 2]}, lr=0.01).decisions[0])
    epoch 2  ReduceLROnPlateau  lr 0.01 -> 0.005: val_loss has not improved on 1 (epoch 1) for 1 check
    """

    epoch: int
    step: int
    hook: str
    directive: TrainingDirective
    reason: str
    count: int = 1
    last_step: int | None = None

    @property
    def summary(self) -> str:
        """What was done and why, with the repeats."""
        what = f"{describe(self.directive)}: " if self.reason == self.directive.reason else ""
        repeats = f" ({self.count} times, up to step {self.last_step})" if self.count > 1 else ""
        return what + self.reason + repeats

    def __str__(self) -> str:
        step = f"  step {self.step}" if self.step else ""
        return f"epoch {self.epoch}{step}  {self.hook}  {self.summary}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def describe(directive: TrainingDirective, effect: str = "") -> str:
    """What a directive does, in words. `effect` is what it did to the rates."""
    return ", ".join(filter(None, [*phrases(directive), effect])) or "note"


class Journal:
    """Writes into a history's list of decisions, and keeps it bounded."""

    def __init__(self, decisions: list[Decision], repeats: Mapping[str, list[int]] | None = None) -> None:
        self.decisions = decisions
        self.repeats = dict(repeats or {})  # by hook and kind: entries, place of the last, and its attempt

    def record(
        self, epoch: int, step: int, hook: str, directive: TrainingDirective, effect: str, attempt: int | None
    ) -> None:
        """`attempt` counts the updates, for a directive from inside a step."""
        is_a_snapshot = actions(directive) == ["snapshot_tags"]
        if attempt is not None or is_a_snapshot:
            attempt = attempt or 0
            key = " ".join([hook, *actions(directive)])
            entries, place, previous = self.repeats.get(key, (0, 0, 0))
            limit = _ENTRIES_IF_ON_EVERY_STEP if attempt - previous <= 1 else _ENTRIES
            if entries >= (_ENTRIES_OF_SNAPSHOTS if is_a_snapshot else limit):
                last = self.decisions[place]
                self.decisions[place] = evolve(last, count=last.count + 1, last_step=step)
                self.repeats[key] = [entries, place, attempt]
                return
            self.repeats[key] = [entries + 1, len(self.decisions), attempt]
        if directive.reason and not effect:
            reason = directive.reason
        else:
            reason = ": ".join(filter(None, [describe(directive, effect), directive.reason]))
        self.decisions.append(Decision(epoch, step, hook, directive, reason))


def dump_directive(directive: TrainingDirective) -> dict[str, Any]:
    """A directive as plain data. What is code is kept by name."""
    data = keywords(directive)
    if directive.schedule is not None:
        data["schedule"] = stored.dump(directive.schedule)
    plain: dict[str, Any] = trees.tree_map(_plain_or_named, data, is_leaf=trees.is_record)
    return plain


def _plain_or_named(value: Any) -> Any:
    return value if isinstance(value, str | int | float | None) else repr(value)


def load_directive(data: Mapping[str, Any]) -> TrainingDirective:
    schedule = {"schedule": stored.load(data["schedule"])} if "schedule" in data else {}
    return TrainingDirective(**{**data, **schedule})


def dump_decision(decision: Decision) -> dict[str, Any]:
    return asdict(decision, recurse=False) | {"directive": dump_directive(decision.directive)}


def load_decision(data: Mapping[str, Any]) -> Decision:
    return Decision(**{**data, "directive": load_directive(data["directive"])})
