"""Transformers that say where, in what order and under what name a hook runs, and what becomes of its errors."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from hooklib.core.access import ON_ONE_RANK
from hooklib.core.dispatch.calling import whereabouts
from hooklib.core.dispatch.handler import Handler, title
from hooklib.core.errors import warn
from hooklib.core.events import BatchPrepared, ForwardCompleted, TrainingEvent
from hooklib.core.habits import knows_habits
from hooklib.core.hooks.handlers import check_events, priorities
from hooklib.core.hooks.hook import Transformer
from hooklib.core.hooks.pipe import Stage
from hooklib.core.text.reprs import given

__tracebackhide__ = True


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
    check_events("on", event_types)

    def apply(handler: Handler) -> list[Handler]:
        role = handler.routing.role
        if role is None:
            return [handler.rerouted(trigger=tuple(dict.fromkeys(event_types)), optional=optional, follows_steps=False)]
        if (role, event_types) != ("wrap_step", (BatchPrepared,)):
            raise TypeError(
                f"on(...) would have no effect on {handler.name}, which runs as {title(role)}. Gate it with when(...)."
            )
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
    pairs = priorities(n)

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


@knows_habits
def rank_zero_only() -> Transformer:
    """Run the hook on rank 0 alone. All ranks still carry out its directives.

    On several ranks, a hook that `changes_weights` is refused, since the ranks would drift apart.

    >>> (print | rank_zero_only())("hello")
    hello
    """

    def apply(handler: Handler) -> list[Handler]:
        def call(event: Any) -> Any:
            if _rank(event) != 0:
                return None
            token = ON_ONE_RANK.set(True)
            try:
                return handler.call(event)
            finally:
                ON_ONE_RANK.reset(token)

        return [evolve(handler, call=call).rerouted(rank_zero_only=True)]

    return Transformer(Stage("rank_zero_only", (), {}, apply, reaches_all=True))


def catch(*exception_types: type[BaseException]) -> Transformer:
    """Turn the hook's exceptions into a warning, and go on.

    Args:
        exception_types: The exceptions to catch. By default, any `Exception`.

    >>> print | catch(OSError)
    print | catch(OSError)
    """
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in exception_types):
        raise TypeError(f"catch takes exception classes, as in catch(OSError), not {exception_types!r}.")
    caught = exception_types or (Exception,)

    def apply(handler: Handler) -> list[Handler]:
        def call(event: Any) -> Any:
            try:
                return handler.call(event)
            except caught as error:
                warn(f"{handler.name} raised {error!r}{whereabouts(event)}. The run goes on.")
                return None

        return [evolve(handler, call=call)]

    return Transformer(Stage("catch", exception_types, {}, apply, reaches_all=True))


def _rank(event: Any) -> int:
    if identity := getattr(event, "identity", None):
        return int(identity.rank)
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(os.environ.get("RANK", "0"))
