"""Metrics: the latest value of each, and means that know how many items they cover."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from attrs import define, field, frozen

from hooklib.core import checks
from hooklib.core.errors import MetricNotFoundError, suggest
from hooklib.core.metric_names import is_among, is_bookkeeping, look_up


def not_reported(subject: str, name: str, names: Collection[str]) -> MetricNotFoundError:
    hint = suggest(name, names, "Reported")
    return MetricNotFoundError(f"{subject} {name!r}, which is not reported.\n{hint}")


@frozen(eq=False, repr=False, slots=False)
class ExpectedMetrics:
    """What a loop knows about its metrics before they are reported."""

    names: tuple[str, ...] = ()
    objects: Mapping[str, Any] = field(factory=dict)  # by name, the metric object behind it
    awaits_validation: bool = False  # validation metrics will come, under names not yet known
    measured: tuple[str, ...] = ()  # by hooks. One that gives a mapping stands for columns `NAME/KEY`.

    def to_come(self, reported: Collection[str]) -> list[str]:
        """The names that may yet be reported."""
        return [*self.names, *self._unseen(reported)]

    def may_be_a_key(self, name: str, reported: Collection[str]) -> bool:
        return any(name.startswith(f"{measured}/") for measured in self._unseen(reported))

    def _unseen(self, reported: Collection[str]) -> list[str]:
        return [name for name in self.measured if not is_among(name, reported)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"measured": ()} | state)  # for pickles of 0.1.0


@frozen(eq=False, repr=False, slots=False)
class Metrics(Mapping[str, float]):
    """The latest value of each metric, with the number of the row that brought it."""

    latest: dict[str, float] = field(factory=dict)
    stamps: dict[str, int] = field(factory=dict)
    rows: int = 0
    expected: ExpectedMetrics = ExpectedMetrics()
    first_rows: dict[str, int] = field(factory=dict)  # the number of the row in which each name first came

    def updated(self, values: Mapping[str, float], row: int) -> Metrics:
        numbers = dict.fromkeys(values, row)
        return Metrics({**self.latest, **values}, self.stamps | numbers, row, self.expected, numbers | self.first_rows)

    def __getitem__(self, name: str) -> float:
        if name in self.latest:
            return self.latest[name]
        found = look_up(str(name), self.latest)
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
        vars(self).update({"expected": state.get("catalog"), "first_rows": {}} | state)  # for pickles of 0.1.0


@frozen
class Mean:
    """A value for `run.report` that says how many items it covers, so that ranks are weighted exactly.

    Args:
        value: The mean on this rank.
        count: The number of items that it is the mean of.

    >>> with hl.attach([]) as run:
    ...     run.report(val_loss=Mean(0.25, count=100))
    >>> run.history["val_loss"]
    [0.25]
    """

    value: Any
    count: float = 1

    def __attrs_post_init__(self) -> None:
        checks.number("Mean's count", self.count)


@define
class RunningSum:
    """Numbers or tensors, added up where they are and in full precision."""

    total: Any = 0.0
    count: int = 0

    def add(self, value: Any) -> None:
        if type(value) is not float and hasattr(value, "detach"):
            value = value.full_tensor() if hasattr(value, "full_tensor") else value.detach()
            value = value.float() if value.is_mps else value.double()
        self.total = self.total + value
        self.count += 1

    def mean(self) -> Mean:
        return Mean(float(self.total) / self.count, self.count)

    def is_finite(self) -> bool:
        return math.isfinite(self.total)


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
