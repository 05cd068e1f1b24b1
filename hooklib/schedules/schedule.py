"""What all schedules share: pipes, parameters and a plot."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import toolz
from attrs import fields, frozen, has

from hooklib.core import checks
from hooklib.core.errors import require
from hooklib.core.hooks import signatures
from hooklib.core.hooks.pipe import Head, Pipe, as_pipe
from hooklib.core.text.reprs import name_of, show_call

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RateFunction = Callable[[float, int], float]


class Schedule(Head, ABC):
    """A pure function `(base_lr, t) -> lr` that can be piped. A plain function will do where none is needed.

    >>> class Halving(Schedule):
    ...     def __call__(self, base_lr, t):
    ...         return base_lr / 2**t
    >>> (Halving() | hl.rescale(10))(1.0, 2)
    2.5
    """

    @abstractmethod
    def __call__(self, base_lr: float, t: int) -> float:
        """The rate of a group that starts from `base_lr`, once `t` epochs or steps have finished."""

    @property
    def parameters(self) -> dict[str, Any]:
        """The values that define it, by name."""
        return {name: getattr(self, name) for name in _defaults(type(self))}

    def bind(self, transformer: Callable[[Any], Any], /) -> Schedule:
        """A new schedule: this one through `transformer`, any function from schedule to schedule."""
        return as_pipe(ScheduleTransformer, transformer)(self)

    def __or__(self, transformer: Callable[[Any], Any]) -> Schedule:
        return self.bind(transformer)

    def plot(self, length: int | None = None, base_lr: float = 1.0, *, ax: Axes | None = None) -> Axes:
        """Draw the rate, and return the axes.

        Args:
            length: How many epochs or steps to draw. By default, the schedule's own length.
            base_lr: The rate to start from.
            ax: The matplotlib axes to draw on. By default, those of a new figure.
        """
        length = length or getattr(self, "length", None)
        if length is None:
            raise ValueError(f"{self!r} has no end. Say how much of it to draw: plot(100).")
        units = range(checks.whole_number("plot's length", length, at_least=1) + 1)
        axes: Axes = ax or require("matplotlib.pyplot", "matplotlib", "Plotting").subplots()[1]
        axes.plot(units, [self(base_lr, t) for t in units], label=repr(self).replace("$", r"\$"))
        axes.set(xlabel="units finished", ylabel="learning rate")
        axes.legend()
        return axes

    def __repr__(self) -> str:
        values = self.parameters
        defaults = _defaults(type(self))
        changed = {name: value for name, value in values.items() if value != defaults.get(name)}
        first = [changed.pop(name) for name in list(values)[:1] if name in changed]
        return show_call(type(self).__name__, *first, **changed)


@frozen(repr=False)
class _Function(Schedule):
    """A user's function as a schedule, perhaps made by their transformer from another one."""

    function: RateFunction
    source: str
    inherited: tuple[tuple[str, Any], ...] = ()

    def __call__(self, base_lr: float, t: int) -> float:
        return self.function(base_lr, t)

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(self.inherited) | getattr(self.function, "parameters", {})

    def __repr__(self) -> str:
        return self.source


def as_schedule(value: Any) -> Schedule:
    if isinstance(value, Schedule):
        return value
    if isinstance(value, type):
        raise TypeError(f"{value.__name__} builds a schedule but is not one. Call it: {value.__name__}(...).")
    if isinstance(value, Pipe):
        raise TypeError(f"{value!r} is a transformer. Pipe a schedule into it: Constant() | {value!r}.")
    signatures.expect(value, 2, "A pure schedule", "f(base_lr, t) -> lr")
    return _Function(value, name_of(value))


def _defaults(cls: Any) -> dict[str, Any]:
    return {attribute.name: attribute.default for attribute in fields(cls)} if has(cls) else {}


def _apply(function: Callable[[Any], Any], schedule: Schedule) -> Schedule:
    made = as_schedule(function(schedule))
    return _Function(made, f"{schedule!r} | {name_of(function)}", tuple(schedule.parameters.items()))


class ScheduleTransformer(Pipe[Schedule]):
    """A function from schedule to schedule that works with `|`."""

    def __call__(self, target: Any, /) -> Schedule:
        schedule: Schedule = toolz.pipe(as_schedule(target), *self._stages)
        return schedule

    @staticmethod
    def _stage(function: Callable[[Any], Any]) -> Callable[[Schedule], Schedule]:
        return functools.partial(_apply, function)
