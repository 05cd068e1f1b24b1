"""Agreeing between ranks: on what the hooks decided, and on the values of metrics."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from attrs import evolve, frozen

from hooklib.backend.ranks import Ranks
from hooklib.core import checks
from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch import Handler, Route, Verdict, dispatch
from hooklib.core.events import EVENTS, TrainingEvent
from hooklib.core.gates import may_open
from hooklib.core.hooks import Hook
from hooklib.core.periodic import CallEvery
from hooklib.core.transformers import on
from hooklib.run.journal import dump_directive, load_directive
from hooklib.schedules.stored import Unstored


@frozen
class Mean:
    """A value for `run.report` that is a mean over `count` items, so that ranks are weighted exactly.

    >>> with hl.attach([]) as run:
    ...     run.report(val_loss=Mean(0.25, count=100))
    >>> run.history["val_loss"]
    [0.25]
    """

    value: Any
    count: float = 1

    def __attrs_post_init__(self) -> None:
        checks.number("Mean's count", self.count)


def reduce_means(ranks: Ranks, values: Mapping[str, Mean]) -> dict[str, float]:
    """Each metric's mean over the ranks that have it, by count. Equal values stay as they are, to the bit."""
    if ranks.size == 1:
        return {name: mean.value for name, mean in values.items()}
    shares: dict[str, list[Mean]] = {}
    for own in ranks.gather(dict(values)):
        for name, mean in own.items():
            shares.setdefault(name, []).extend([mean] if mean.count else [])

    def reduced(means: list[Mean]) -> float:
        if len({mean.value for mean in means}) <= 1:
            return means[0].value if means else math.nan
        return float(sum(mean.value * mean.count for mean in means) / sum(mean.count for mean in means))

    return {name: reduced(means) for name, means in shares.items()}


class Agreement:
    """Dispatches on every rank, then gives all ranks the same verdicts, or the same error."""

    def __init__(self, ranks: Ranks, clock: Callable[[], float]) -> None:
        self.ranks, self._clock = ranks, clock
        self.seconds = 0.0  # rank 0's clock at the last agreement

    def padding(self, handlers: list[Handler]) -> list[Handler]:
        """If the ranks have different hooks, idle ones that make all of them meet at the same events."""
        own = [(repr(h.hook), [kind for kind in EVENTS if h.listens_to(kind)]) for h in handlers]
        everyone = self.ranks.gather(own)
        kinds = {kind for other in everyone for _, listened in other for kind in listened}
        return [Handler.of(Hook(_idle) | on(*kinds))] if any(other != own for other in everyone) else []

    def dispatch(self, route: Route, event: Any, verdicts: list[Verdict]) -> Any:
        if not any(_may_decide(handler, event) for handler in route):
            event = dispatch(route, event, verdicts)
            if verdicts:
                raise ValueError(
                    f"{verdicts[0].handler.name} returned a directive, but is declared only to watch, so the ranks "
                    "cannot agree on it. Remove its `-> None` or its `decides = ()`."
                )
            return event
        failure = None
        try:
            event = dispatch(route, event, verdicts)
        except Exception as error:
            failure = error
        self.agree(route, verdicts, failure)
        return event

    def agree(self, route: Route, verdicts: list[Verdict], failure: Exception | None = None) -> None:
        """Replace `verdicts` by those of all ranks. One hook's equal directives count once."""
        now = self._clock() if self.ranks.rank == 0 else 0.0
        news, self.seconds = self.ranks.maximum(bool(verdicts or failure), now)
        if not news:
            return
        names = [handler.name for handler in route]

        def own() -> list[tuple[str, int, dict[str, Any]]]:
            if failure:
                raise failure
            places = [route.index(verdict.handler) for verdict in verdicts]
            return [
                (names[place], names[:place].count(names[place]), dump_directive(verdict.directive))
                for place, verdict in zip(places, verdicts, strict=True)
            ]

        agreed: dict[tuple[str, int, str, int], dict[str, Any]] = {}
        for entries in self.ranks.on_each(own):
            seen: Counter[tuple[str, int, str]] = Counter()
            for name, ordinal, data in entries:
                key = (name, ordinal, repr(data | {"reason": None}))
                seen[key] += 1
                agreed.setdefault((*key, seen[key]), data)
        local = [verdict.directive for verdict in verdicts]
        stand_in = Handler.of(Hook(_idle))
        verdicts[:] = [Verdict(evolve(stand_in, name=key[0]), _revived(data, local)) for key, data in agreed.items()]


def _idle(event: TrainingEvent) -> TrainingDirective | None:
    return None


def _may_decide(handler: Handler, event: TrainingEvent) -> bool:
    """Whether the hook could return a directive on any rank. Every rank gets the same answer."""
    if handler.routing.decides == () and not any(map(_is_timed, handler.hook._layers())):
        return False
    return may_open(handler.hook, event)


def _is_timed(layer: object) -> bool:
    """Such a gate needs rank 0's clock, which comes with each agreement."""
    return isinstance(layer, CallEvery) and layer.unit == "second"


def _revived(data: dict[str, Any], local: list[TrainingDirective]) -> TrainingDirective:
    directive = load_directive(data)
    if not isinstance(directive.schedule, Unstored):
        return directive
    for own in local:
        if dump_directive(own).get("schedule") == data["schedule"]:
            return evolve(directive, schedule=own.schedule)
    raise ValueError(f"The schedule {directive.schedule!r} is code and cannot be sent. Return it on every rank.")
