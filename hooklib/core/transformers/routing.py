"""Transformers that say where, in what order and under what name a hook runs. They cost nothing to call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from attrs import evolve

from hooklib.core.dispatch.handler import Handler, title
from hooklib.core.errors import warn
from hooklib.core.events import BatchPrepared, ForwardCompleted, TrainingEvent
from hooklib.core.hooks import declarations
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
    declarations.check_events("on", event_types)

    def apply(handler: Handler) -> list[Handler]:
        role = handler.routing.role
        if role is None:
            return [handler.rerouted(trigger=tuple(dict.fromkeys(event_types)), optional=optional)]
        if (role, event_types) != ("wrap_step", (BatchPrepared,)):
            warn(f"on(...) has no effect on {handler.name}, which runs as {title(role)}. Gate it with when(...).")
        return [handler.rerouted(optional=optional)]

    return Transformer(Stage("on", event_types, given(optional=optional or None), apply))


def priority(n: float | Mapping[type[TrainingEvent], float]) -> Transformer:
    """Set the hook's place among those of the same event.

    Args:
        n: Lower runs first. The default is 0, and ties keep list order. A mapping sets it by event.

    >>> hl.HookRegistry([print, repr | priority(-1)])
    EpochCompleted  repr | priority(-1)
                    print
    """
    pairs = declarations.priorities(n)

    def apply(handler: Handler) -> list[Handler]:
        return [handler.rerouted(priorities=handler.routing.priorities + pairs)]

    return Transformer(Stage("priority", (dict(n) if isinstance(n, Mapping) else n,), {}, apply, reaches_all=True))


def runs_after(name: str) -> Transformer:
    """Declare that the hook called `name` runs first. A run whose order is otherwise refuses to start.

    It moves nothing, except that it waits for a hook whose priority is infinite, such as a logger.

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


def _check_names(subject: str, *names: Any) -> None:
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{subject} takes a name as text, as in {subject}('name'), not {names!r}.")
    if not all(names):
        raise ValueError(f"{subject} takes a name that is not empty.")
