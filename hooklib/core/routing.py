"""What a registry must know about a hook in order to place it."""

from __future__ import annotations

from attrs import evolve, frozen

from hooklib.core.events import TrainingEvent

Trigger = tuple[type[TrainingEvent], ...]


@frozen(kw_only=True)
class Routing:
    trigger: Trigger = ()
    optional: bool = False  # a loop that cannot send the trigger may leave the hook out
    passive: bool = False  # never called: it stands for an object that only has handlers
    priorities: tuple[tuple[type[TrainingEvent], float], ...] = ()  # the last match holds
    runs_after: tuple[str, ...] = ()
    captures: tuple[str, ...] = ()
    metric: str | None = None
    decides: tuple[str, ...] | None = None

    def implying(self, *trigger: type[TrainingEvent]) -> Routing:
        """With this trigger, unless there is one already."""
        return self if self.trigger else evolve(self, trigger=trigger)

    def priority(self, kind: type) -> float:
        return next((n for event, n in reversed(self.priorities) if issubclass(kind, event)), 0)
