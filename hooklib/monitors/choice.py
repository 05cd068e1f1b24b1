"""Which of the reported metrics a name, or no name, stands for."""

from __future__ import annotations

from collections.abc import Collection

from hooklib.core.errors import RefusedError
from hooklib.core.metric_names import (
    VALIDATION_PREFIXES,
    in_split,
    is_validation,
    look_up,
    names_another_split,
    read,
    squeeze,
)
from hooklib.monitors.vocabulary import direction_of, is_loss, measures_the_model

_HELD_OUT = {"holdout", "heldout", "oof", "cv", "ood", "unseen"}


def find_metric(wanted: str | None, names: Collection[str], awaits_validation: bool = False) -> str | None:
    """That name; else, if it names no split, its validation metric, or else its training metric.

    With `awaits_validation`, better names are still to come, so it does not settle for less.
    """
    if wanted is None:
        best = min(filter(measures_the_model, names), key=_rank, default=None)
        is_final = best is not None and is_validation(best) and is_loss(best) and not names_another_split(best)
        return best if is_final or not awaits_validation else None
    if found := look_up(wanted, names):
        return found
    if read(wanted).split is not None:  # as in "fraction_valid", that word may be part of the metric's own name
        prefixes = [] if wanted.startswith(VALIDATION_PREFIXES) else ["val_", "train_"]
        return next((prefix + wanted for prefix in prefixes if prefix + wanted in names), None)
    return in_split("val", wanted, names) or (None if awaits_validation else in_split("train", wanted, names))


def is_held_out(name: str) -> bool:
    return read(name).split in ("val", "test") or not _HELD_OUT.isdisjoint([*read(name).words, squeeze(name)[:7]])


def passed_over(chosen: str, names: Collection[str]) -> list[str]:
    """The held-out metrics that a monitor without a name would leave aside for a training one."""
    if is_held_out(chosen):
        return []
    return [name for name in names if is_held_out(name) and measures_the_model(name)]


def doubtful(subject: str, chosen: str, others: Collection[str]) -> RefusedError:
    return RefusedError(f"{subject} is given no metric, and could mean {' or '.join([chosen, *others])}. Name one.")


def _rank(name: str) -> tuple[int, bool, bool, bool]:
    """Lower is preferred. Ties go to the first reported."""
    is_plain_loss = read(name).words == ("loss",)
    return _group(name), names_another_split(name), not is_plain_loss, direction_of(name) is None


def _group(name: str) -> int:
    """A validation loss, another validation metric, a training loss, the rest."""
    if is_validation(name):
        return 0 if is_loss(name) else 1
    return 2 if is_loss(name) and read(name).split != "test" else 3
