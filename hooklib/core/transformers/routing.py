"""Transformers that say where, in what order and under what name a hook runs. They cost nothing to call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attrs import evolve

from hooklib.core import checks
from hooklib.core.dispatch.handler import Handler
from hooklib.core.events import ForwardCompleted, TrainingEvent
from hooklib.core.hooks.hook import Transformer
from hooklib.core.hooks.pipe import Stage
from hooklib.core.text.reprs import given


def on(*event_types: type[TrainingEvent], optional: bool = False) -> Transformer:
    """Set the trigger, of a function or of a method.

    Args:
        event_types: The events that call the hook. `TrainingEvent` means every event of training.
        optional: Whether a loop that cannot send them leaves the hook out. Otherwise it refuses the hook.

    >>> @on(hl.RunCompleted)
    ... def goodbye(event):
    ...     print(event.completion_reason)
    >>> _ = hl.replay([goodbye], {"loss": [1.0]})
    normal_completion
    """
    _check_events("on", event_types)

    def apply(handler: Handler) -> list[Handler]:
        return [handler.rerouted(trigger=tuple(dict.fromkeys(event_types)), role=None, optional=optional)]

    return Transformer(Stage("on", event_types, given(optional=optional or None), apply))


def priority(n: float | Mapping[type[TrainingEvent], float]) -> Transformer:
    """Set the hook's place among those of the same event.

    Args:
        n: Lower runs first. The default is 0, and ties keep list order. A mapping sets it by event.

    >>> hl.HookRegistry([print, repr | priority(-1)])
    EpochCompleted  repr | priority(-1)
                    print
    """
    by_event = dict(n) if isinstance(n, Mapping) else {TrainingEvent: n}
    _check_events("priority", tuple(by_event))
    pairs = tuple((kind, checks.number("A priority", value, "[-inf, inf]")) for kind, value in by_event.items())

    def apply(handler: Handler) -> list[Handler]:
        return [handler.rerouted(priorities=handler.routing.priorities + pairs)]

    return Transformer(Stage("priority", (by_event if isinstance(n, Mapping) else n,), {}, apply, reaches_all=True))


def runs_after(name: str) -> Transformer:
    """Declare that the hook called `name` runs first. A run whose order is otherwise refuses to start.

    >>> len(hl.replay([hl.EarlyStopping(), hl.stop() | runs_after("EarlyStopping")], {"loss": [1, 2]}))
    1
    """
    _check_names("runs_after", name)

    def apply(handler: Handler) -> list[Handler]:
        return [handler.rerouted(runs_after=(*handler.routing.runs_after, name))]

    return Transformer(Stage("runs_after", (name,), {}, apply))


def capture(*module_names: str) -> Transformer:
    """Have modules' outputs in `ForwardCompleted.captures`. That event becomes the trigger if there is none.

    Args:
        module_names: The modules, as `model.named_modules()` names them.

    >>> (lambda event: event.captures["body.0"].std()) | capture("body.0")
    <lambda> | capture('body.0')
    """
    _check_names("capture", *module_names)

    def apply(handler: Handler) -> list[Handler]:
        return [handler.rerouted(captures=handler.routing.captures + module_names).implying(ForwardCompleted)]

    return Transformer(Stage("capture", module_names, {}, apply))


def named(name: str) -> Transformer:
    """Give the hook this `name`: in the journal, in errors, and as the key of its state.

    >>> (hl.stop() | named("budget")).base_hook_name
    'budget'
    """
    _check_names("named", name)
    return Transformer(Stage("named", (name,), {}, lambda handler: [evolve(handler, name=name)], reaches_all=True))


def _check_events(subject: str, kinds: tuple[Any, ...]) -> None:
    if not kinds or not all(isinstance(kind, type) and issubclass(kind, TrainingEvent) for kind in kinds):
        raise TypeError(f"{subject} takes event classes, such as hooklib.EpochStarted, not {kinds!r}.")


def _check_names(subject: str, *names: Any) -> None:
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{subject} takes a name as text, as in {subject}('name'), not {names!r}.")
    if not all(names):
        raise ValueError(f"{subject} takes a name that is not empty.")
