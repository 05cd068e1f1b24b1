"""Which weights a hook keeps for a value."""

from __future__ import annotations

from typing import Any, Literal

from hooklib.core import checks
from hooklib.core.errors import RefusedError
from hooklib.core.events import TrainingEvent

Weights = Literal["live", "average"]
WEIGHTS_ARGUMENT = """
    weights: Under `EMA` or `SWA`, which the metric scores: "live" or "average". By default it is the average for a
        value from a validation, and the live weights for any other.
"""


def checked(weights: Weights | None) -> Weights | None:
    if weights is not None:
        checks.choice("weights", weights, ("live", "average"))
    return weights


def scored_by(hook: Any, event: TrainingEvent) -> Weights:
    """Those that the latest value of the hook's metric has scored."""
    access = event.access
    if hook.weights or access.scored is None:
        said: Weights = hook.weights or "average"
        return said
    name = hook.monitor.extractor.find_name(event)
    seen: Weights | None = access.scored.of(name) if name else "live"
    if seen is None and access.averaged_weights:
        raise RefusedError(
            f"{hook.base_hook_name} cannot know whether {name} scores the live weights or their average, since the "
            "loop has had both since its last update. Pass it weights='live' or weights='average'."
        )
    return seen or "live"
