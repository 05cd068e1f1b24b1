"""Metric names, and the latest value of each metric."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from attrs import field, frozen

from hooklib.core.errors import MetricNotFoundError, suggest

VALIDATION_PREFIXES = ("val_", "val/", "valid_", "eval_")


def is_validation(name: str) -> bool:
    return name.startswith(VALIDATION_PREFIXES)


def is_bookkeeping(name: str) -> bool:
    """Whether the run itself fills this column of a row."""
    return name in ("epoch", "step", "lr") or name.startswith("lr/")


def validation_names(name: str) -> list[str]:
    """`name` under each validation prefix, in place of the one that it may have."""
    prefix = next((prefix for prefix in VALIDATION_PREFIXES if name.startswith(prefix)), "")
    return [other + name.removeprefix(prefix) for other in VALIDATION_PREFIXES]


def spellings(name: str) -> list[str]:
    """The names that stand for `name`, itself first."""
    return [name, *validation_names(name)] if is_validation(name) else [name]


def squeeze(name: str) -> str:
    """`name` without case and spacing."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def first_present(candidates: Collection[str], names: Collection[str], loosely: bool = False) -> str | None:
    """The first of `candidates` that is among `names`, as it is spelled there."""
    if not loosely:
        return next((name for name in candidates if name in names), None)
    squeezed = {squeeze(name): name for name in names}
    return next((squeezed[key] for key in map(squeeze, candidates) if key in squeezed), None)


def not_reported(subject: str, name: str, names: Collection[str]) -> MetricNotFoundError:
    hint = suggest(name, names, "Reported")
    return MetricNotFoundError(f"{subject} {name!r}, which is not reported.\n{hint}")


@frozen(eq=False, repr=False, slots=False)
class ExpectedMetrics:
    """What a loop knows about its metrics before they are reported."""

    names: tuple[str, ...] = ()
    objects: Mapping[str, Any] = field(factory=dict)  # by name, the metric object behind it
    awaits_validation: bool = False  # validation metrics will come, under names not yet known
    loose: bool = False  # names match whatever their case and spacing


@frozen(eq=False, repr=False, slots=False)
class Metrics(Mapping[str, float]):
    """The latest value of each metric, with the number of the row that brought it."""

    latest: dict[str, float] = field(factory=dict)
    stamps: dict[str, int] = field(factory=dict)
    rows: int = 0
    expected: ExpectedMetrics = ExpectedMetrics()

    def updated(self, values: Mapping[str, float], row: int) -> Metrics:
        return Metrics({**self.latest, **values}, self.stamps | dict.fromkeys(values, row), row, self.expected)

    def __getitem__(self, name: str) -> float:
        if name in self.latest:
            return self.latest[name]
        found = first_present(spellings(str(name)), self.latest, self.expected.loose)
        if found is None:
            raise not_reported("A hook reads", name, self.latest)
        return self.latest[found]

    def __iter__(self) -> Iterator[str]:
        return iter(self.latest)

    def __len__(self) -> int:
        return len(self.latest)

    def __repr__(self) -> str:
        return repr(self.latest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"expected": state.get("catalog")} | state)  # its name in pickles of 0.1.0


def as_number(name: Any, value: Any) -> float:
    """A reported value as a float. It may be a number, a NumPy scalar or a tensor of one element."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"A metric's name must be text, not {name!r}.")
    if is_bookkeeping(name):
        raise ValueError(f"The run fills in {name!r} itself. Leave it out, or report it under another name.")
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError):
        pass
    what = f"has the shape {tuple(value.shape)}: report its mean" if hasattr(value, "shape") else f"is {value!r}"
    raise TypeError(f"The metric {name!r} must be one number, but it {what}.")
