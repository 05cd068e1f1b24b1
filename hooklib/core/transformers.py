"""Transformers that say where, in what order and under what name a hook runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from hooklib.core import checks
from hooklib.core.composition import Transformer, stage
from hooklib.core.errors import warn
from hooklib.core.events import ForwardCompleted, TrainingEvent
from hooklib.core.hooks import TrainerHook
from hooklib.core.layers import Layer
from hooklib.core.questions import title
from hooklib.core.source import given, show_call

__tracebackhide__ = True


class Routed(Layer):
    """Replaces fields of the routing, or extends them."""

    def __init__(
        self, wrapped: TrainerHook, extend: bool = False, implies: tuple[Any, ...] = (), **changes: Any
    ) -> None:
        super().__init__(wrapped)
        if extend:
            changes = {name: getattr(self._routing, name) + value for name, value in changes.items()}
        self._route(evolve(self._routing, **changes).implying(*implies))


class _Named(Layer):
    def __init__(self, wrapped: TrainerHook, name: str) -> None:
        super().__init__(wrapped)
        self.base_hook_name = name


class _RankZero(Layer):
    def __call__(self, event: Any = None, /) -> Any:
        identity = getattr(event, "identity", None)
        return self._next(event) if (identity.rank if identity else _own_rank()) == 0 else None


class _Catch(Layer):
    def __init__(self, wrapped: TrainerHook, types: tuple[type[BaseException], ...]) -> None:
        super().__init__(wrapped)
        self.types = types

    def __call__(self, event: Any = None, /) -> Any:
        try:
            return self._next(event)
        except self.types as error:
            warn(f"{self.base_hook_name} raised {error!r}{whereabouts(event)}. The run goes on.")
            return None


def whereabouts(event: Any) -> str:
    if not isinstance(event, TrainingEvent):
        return ""
    return f" at {title(type(event))} (epoch {event.epoch}, step {event.step})"


def on(*event_types: type[TrainingEvent], optional: bool = False) -> Transformer:
    """Set the trigger, of a function or of a method. `on(TrainingEvent)` means every event.

    A loop that cannot send the trigger refuses the hook, unless it is `optional`.

    >>> @on(hl.RunCompleted)
    ... def goodbye(event):
    ...     print(event.completion_reason)
    >>> _ = hl.replay([goodbye], {"loss": [1.0]})
    normal_completion
    """
    _check_events("on", event_types)
    source = show_call("on", *event_types, **given(optional=optional or None))
    return stage(source, Routed, trigger=tuple(dict.fromkeys(event_types)), optional=optional)


def priority(n: float | Mapping[type[TrainingEvent], float]) -> Transformer:
    """Lower runs first. The default is 0, and ties keep list order. A mapping sets it by event.

    >>> hl.HookRegistry([print, repr | priority(-1)])
    EpochCompleted  repr | priority(-1)
                    print
    """
    by_event = dict(n) if isinstance(n, Mapping) else {TrainingEvent: n}
    _check_events("priority", tuple(by_event))
    pairs = tuple((kind, checks.number("A priority", value, "[-inf, inf]")) for kind, value in by_event.items())
    return stage(show_call("priority", n), Routed, is_gate=False, extend=True, priorities=pairs)


def runs_after(name: str) -> Transformer:
    """Declare that the hook called `name` runs first. A run whose order is otherwise refuses to start.

    >>> len(hl.replay([hl.EarlyStopping(), hl.stop() | runs_after("EarlyStopping")], {"loss": [1, 2]}))
    1
    """
    _check_names("runs_after", name)
    return stage(show_call("runs_after", name), Routed, extend=True, runs_after=(name,))


def capture(*module_names: str) -> Transformer:
    """Have these modules' outputs in `ForwardCompleted.captures`, which becomes the trigger if there is none.

    >>> (lambda event: event.captures["body.0"].std()) | capture("body.0")
    <lambda> | capture('body.0')
    """
    _check_names("capture", *module_names)
    source = show_call("capture", *module_names)
    return stage(source, Routed, extend=True, implies=(ForwardCompleted,), captures=module_names)


def named(name: str) -> Transformer:
    """Rename the hook: in the journal, in errors, and as the key of its state.

    >>> (hl.stop() | named("budget")).base_hook_name
    'budget'
    """
    _check_names("named", name)
    return stage(show_call("named", name), _Named, is_gate=False, name=name)


def rank_zero_only() -> Transformer:
    """Run the hook on rank 0 alone. All ranks still carry out its directives.

    >>> (print | rank_zero_only())("hello")
    hello
    """
    return stage("rank_zero_only()", _RankZero, is_gate=False)


def catch(*exception_types: type[BaseException]) -> Transformer:
    """Turn these exceptions (by default any `Exception`) into a warning, and go on.

    >>> print | catch(OSError)
    print | catch(OSError)
    """
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in exception_types):
        raise TypeError(f"catch takes exception classes, as in catch(OSError), not {exception_types!r}.")
    source = show_call("catch", *exception_types)
    return stage(source, _Catch, is_gate=False, types=exception_types or (Exception,))


def _check_events(subject: str, kinds: tuple[Any, ...]) -> None:
    if not kinds or not all(isinstance(kind, type) and issubclass(kind, TrainingEvent) for kind in kinds):
        raise TypeError(f"{subject} takes event classes, such as hooklib.EpochStarted, not {kinds!r}.")


def _check_names(subject: str, *names: Any) -> None:
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{subject} takes a name as text, as in {subject}('name'), not {names!r}.")
    if not all(names):
        raise ValueError(f"{subject} takes a name that is not empty.")


def _own_rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(os.environ.get("RANK", "0"))
