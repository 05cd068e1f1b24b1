"""`measure`: the hook that adds metrics."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from hooklib.core.events import MetricsReported, TrainingEvent
from hooklib.core.hooks import signatures
from hooklib.core.hooks.hook import Hook, TrainerHook
from hooklib.core.hooks.state import StateTree, state_in
from hooklib.core.metric_names import is_among, is_bookkeeping
from hooklib.core.metrics import as_number
from hooklib.core.text.reprs import show, show_call

Function = Callable[..., Any]

__tracebackhide__ = True


def measure(values: Mapping[str, Function] | None = None, **functions: Function) -> TrainerHook:
    """The hook that adds metrics to the history, for monitors, loggers and plots.

    It runs when a row is built, before all other hooks. On any other trigger, its values stay on the device,
    and the next row has their mean. The values of several ranks are averaged.

    Args:
        values: Functions by name, for names that cannot be keywords, such as "val/bleu".
        functions: Functions by name. Each takes the event, or nothing. It returns a number, a tensor of one
            element, None for no value, or a mapping, whose keys become `NAME/KEY`.

    >>> gap = measure(gap=lambda event: event.row["val_loss"] - event.row["train_loss"])
    >>> hl.replay([gap], {"train_loss": [3, 1], "val_loss": [3.5, 2]})["gap"]
    [0.5, 1.0]
    """
    if not isinstance(values, Mapping | None) or not (values or functions):
        raise TypeError(f"measure takes functions by name, as in measure(val_bleu=bleu), not {show(values)}.")
    for name in functions.keys() & (values or {}).keys():
        raise ValueError(f"measure is given {name!r} twice. Give each metric a name of its own.")
    source = show_call("measure", *([dict(values)] if values else []), **functions)
    return Measure({**(values or {}), **functions}, source)


class Measure(Hook):
    """Calling it gives the values, and hands them to the event's run."""

    trigger = (MetricsReported,)
    decides = ()

    def __init__(self, functions: Mapping[str, Function], source: str) -> None:
        has_state = any(map(state_in, functions.values()))
        super().__init__((_StatefulFunctions if has_state else _Functions)(functions, source), "measure")
        self._source = source
        self._hook_measures = tuple(functions)
        self.declare_metric(",".join(map(str, functions)))


class _Functions:
    def __init__(self, functions: Mapping[str, Function], source: str) -> None:
        for name, function in functions.items():
            if not isinstance(name, str) or not name:
                raise ValueError(f"{source} cannot name a metric {name!r}. A name is text, and is not empty.")
            if is_bookkeeping(name):
                raise ValueError(f"{source} cannot name a metric {name!r}: the run fills that column. Choose another.")
            if isinstance(function, type) or not (callable(function) and signatures.fits_a_hook(function)):
                raise TypeError(f"{source} needs for {name!r} a function of the event or of nothing.")
        self._functions = dict(functions)
        self._get_the_event = {name for name, function in functions.items() if signatures.wants_event(function)}
        self._source = source

    def __call__(self, event: TrainingEvent) -> dict[str, Any]:
        access = event.access
        values: dict[str, Any] = {}
        for name, function in self._functions.items():
            if access.is_replay and is_among(name, access.host_reports):
                continue
            result = function(event) if name in self._get_the_event else function()
            named = (
                {f"{name}/{key}": part for key, part in result.items()}
                if isinstance(result, Mapping)
                else {name: result}
            )
            values |= {key: self._checked(key, value) for key, value in named.items() if value is not None}
        access.record(self._source, values)
        return values

    def _checked(self, name: str, value: Any) -> Any:
        """A tensor is not read."""
        if hasattr(value, "detach") and math.prod(value.shape) == 1:
            return value.detach().reshape(())
        try:
            return as_number(name, value)
        except TypeError as error:
            raise TypeError(f"{self._source}: {error}") from None


class _StatefulFunctions(_Functions, StateTree):
    def __init__(self, functions: Mapping[str, Function], source: str) -> None:
        _Functions.__init__(self, functions, source)
        StateTree.__init__(self, {name: function for name, function in functions.items() if state_in(function)}, source)
