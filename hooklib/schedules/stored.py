"""Schedules as plain data, for checkpoints and journals."""

from __future__ import annotations

from typing import Any

from attrs import fields, frozen

from hooklib.core.text.reprs import show
from hooklib.schedules.curves import Constant, Cosine, Exponential, Polynomial, Step
from hooklib.schedules.schedule import RateFunction, Schedule
from hooklib.schedules.transformers import Rescale, RestartAt, Then, Warmup

_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Constant, Cosine, Exponential, Polynomial, Step, Warmup, Rescale, RestartAt, Then)
}
_NESTED = ("inner", "second")


@frozen(repr=False)
class Unstored(Schedule):
    """Stands for a user's own schedule, of which only the name could be kept."""

    source: str

    def __call__(self, base_lr: float, t: int) -> float:
        raise ValueError(f"The schedule {self.source} is code, and only its name was kept.")

    def __repr__(self) -> str:
        return self.source


def dump(schedule: RateFunction) -> dict[str, Any]:
    """A built-in schedule whole, and any other by name."""
    kind: Any = type(schedule)
    if kind in _KINDS.values():
        values = {attribute.name: getattr(schedule, attribute.name) for attribute in fields(kind)}
        inner = {name: dump(values[name]) for name in _NESTED if name in values}
        if all("type" in part for part in inner.values()):
            return {"type": kind.__name__, **values, **inner}
    return {"source": show(schedule)}


def load(data: dict[str, Any]) -> Schedule:
    if "type" not in data:
        return Unstored(data["source"])
    values = {name: load(value) if name in _NESTED else value for name, value in data.items() if name != "type"}
    schedule: Schedule = _KINDS[data["type"]](**values)
    return schedule
