"""Transformers: functions from hook to hook, our own and users'."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import toolz
from attrs import evolve, frozen

from hooklib.core.chains import as_hook
from hooklib.core.hooks import Hook, TrainerHook, holders
from hooklib.core.layers import Layer, Stage, gate_states, with_gates
from hooklib.core.pipes import Pipe
from hooklib.core.references import portable
from hooklib.core.routing import Routing
from hooklib.core.source import name_of
from hooklib.core.state import Holders, Holdings

__tracebackhide__ = True


class Transformer(Pipe[TrainerHook]):
    """A function from hook to hook that works with `|`, as a decorator and in `toolz.pipe`."""

    @staticmethod
    def _start(target: Any) -> TrainerHook:
        hook = as_hook(target)
        return with_gates(hook._anew(), gate_states(hook))

    @staticmethod
    def _stage(function: Callable[[Any], Any]) -> Stage:
        return Stage(name_of(function), _Applying(function))

    @property
    def __wrapped__(self) -> Callable[[Any], Any]:
        """The function that `@transformer` decorated."""
        match self._stages:
            case [Stage(build=_Applying(function=function))]:
                return function
        raise AttributeError("__wrapped__")


def transformer(function: Callable[[Any], Any]) -> Transformer:
    """Let your own function from callable to callable stand on either side of a `|`, and decorate.

    >>> @transformer
    ... def twice(hook):
    ...     return lambda event: [hook(event), hook(event)]
    >>> print | twice | hl.call_every(5)
    print | twice | call_every(5)
    """
    return Transformer._of(function)


def stage(source: str, layer: Callable[..., Layer], *, is_gate: bool = True, **options: Any) -> Transformer:
    """The transformer that puts `layer(hook, **options)` around a hook."""
    return Transformer(Stage(source, functools.partial(layer, **options), is_gate))


@frozen
class _Applying:
    function: Callable[[Any], Any]

    def __call__(self, hook: TrainerHook) -> Layer:
        return _Custom(hook, self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Applying, (portable(self.function),)


class _Handed(Hook):
    """What a user's transformer is given: a hook without state of its own, which counts its calls."""

    def __init__(self, layer: _Custom) -> None:
        self.wrapped, self._layer = layer._next, layer
        self.base_hook_name = self._source = layer.base_hook_name

    def __call__(self, event: Any = None, /) -> Any:
        self._layer._passes += 1
        return self.wrapped(event)

    @property
    def _routing(self) -> Routing:
        return self._layer.wrapped._routing

    def _holders(self) -> Holders:
        return {}

    def _companions(self) -> list[TrainerHook]:
        return []


class _Custom(Layer):
    """A user's transformer, applied."""

    _passes: int = 0

    def __init__(self, wrapped: TrainerHook, function: Callable[[Any], Any]) -> None:
        super().__init__(wrapped)
        self.function = function
        made = self._apply()
        extra = getattr(made.wrapped if type(made) is Hook else made, "parameters", None)
        self.parameters = toolz.merge(self.parameters, made.parameters, extra if type(extra) is dict else {})
        piped = isinstance(list(made._layers())[-1], _Handed)  # it was built from hooklib's transformers
        routing = made._routing if piped else self._routing.implying(*made._routing.trigger)
        self._route(evolve(routing, decides=None))

    def _apply(self) -> TrainerHook:
        made = self.function(_Handed(self))
        if not callable(made):
            raise TypeError(f"The transformer {name_of(self.function)} must return a callable, not {made!r}.")
        self.made = as_hook(made)
        return self.made

    def __call__(self, event: Any = None, /) -> Any:
        return self.made(event)

    def _held(self) -> Holders:
        return {name_of(self.function): _Applied(self)}

    def _layers(self) -> Iterator[TrainerHook]:
        yield from (layer for layer in self.made._layers() if isinstance(layer, Layer))
        yield from super()._layers()

    def _companions(self) -> list[TrainerHook]:
        return [*super()._companions(), *self.made._companions()]


class _Applied(Holdings):
    """The state of a user's transformer. Applying it again also resets what it keeps in a closure."""

    def __init__(self, layer: _Custom) -> None:
        super().__init__(holders(layer.made))
        self.layer = layer

    def reset(self) -> None:
        Holdings(holders(self.layer._apply())).reset()
