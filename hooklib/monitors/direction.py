"""Whether a metric is better higher or lower."""

from __future__ import annotations

from typing import Any, Literal

from hooklib.core import checks
from hooklib.monitors.vocabulary import Direction

BestIs = Literal["auto", "higher", "lower"]
Mode = Literal["min", "max"]


def stated(best_is: BestIs, mode: Mode | None) -> Direction | None:
    """The direction that these two arguments give, if any."""
    checks.choice("best_is", best_is, ("auto", "higher", "lower"))
    if mode is None:
        return None if best_is == "auto" else best_is
    checks.choice("mode", mode, ("min", "max"))
    direction: Direction = "lower" if mode == "min" else "higher"
    if best_is not in ("auto", direction):
        raise ValueError(f"mode={mode!r} contradicts best_is={best_is!r}. Give one of them.")
    return direction


def of_object(metric: Any) -> Direction | None:
    higher = getattr(metric, "higher_is_better", None)
    if higher is None:
        return None
    return "higher" if higher else "lower"
