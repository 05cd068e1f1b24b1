"""Layers: the hooks that transformers put around a hook."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from attrs import frozen

from hooklib.core.hooks import Hook, TrainerHook, holders
from hooklib.core.routing import Routing
from hooklib.core.state import Holders, Holdings, numbered

__tracebackhide__ = True


@frozen(repr=False)
class Stage:
    """One step of a pipe. A gate reaches a hook's trigger alone, any other stage all of its handlers."""

    source: str
    build: Callable[[TrainerHook], Layer]
    is_gate: bool = True

    def __call__(self, hook: TrainerHook) -> TrainerHook:
        return hook._through(self)

    def around(self, hook: TrainerHook) -> Layer:
        layer = self.build(hook)
        layer._stage, layer._source = self, self.source
        return layer

    def __repr__(self) -> str:
        return self.source


class Layer(Hook):
    """A hook around a hook. On its own it changes the routing at most, and costs nothing to call."""

    wrapped: TrainerHook
    _stage: Stage
    _passes: int | None = None  # in layers that may hold a call back, how many they have let through

    def __init__(self, wrapped: TrainerHook) -> None:
        self.wrapped, self._next = wrapped, wrapped._direct()
        self.base_hook_name, self.parameters = wrapped.base_hook_name, dict(wrapped.parameters)
        self.__doc__ = wrapped.__doc__
        self._route(wrapped._routing)

    def _route(self, routing: Routing) -> None:
        self._routed, self.trigger = routing, routing.trigger

    def _held(self) -> Holders:
        """What holds this layer's own state."""
        return {}

    def __repr__(self) -> str:
        return f"{self.wrapped!r} | {self._source}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._stage, self.wrapped, gate_states(self))

    @property
    def _routing(self) -> Routing:
        return self._routed

    def _pipeline(self) -> list[str]:
        return [*self.wrapped._pipeline(), self._source]

    def _holders(self) -> Holders:
        inner = [(key.partition("#")[0], holder) for key, holder in holders(self.wrapped).items()]
        return numbered([*inner, *self._held().items()])

    def _companions(self) -> list[TrainerHook]:
        inner = self.wrapped._companions()
        return inner if self._stage.is_gate else list(map(self._stage, inner))

    def _anew(self) -> TrainerHook:
        return self._stage(self.wrapped._anew())

    def _bound_to(self, instance: Any, name: str | None) -> TrainerHook:
        return self._stage(self.wrapped._bound_to(instance, name))


def _gates(hook: TrainerHook) -> list[Holdings]:
    return [Holdings(layer._held()) for layer in hook._layers() if isinstance(layer, Layer)]


def gate_states(hook: TrainerHook) -> list[dict[str, Any]]:
    return [copy.deepcopy(gate.state_dict()) for gate in _gates(hook)]


def with_gates(hook: TrainerHook, states: list[dict[str, Any]]) -> TrainerHook:
    for gate, state in zip(_gates(hook), states, strict=True):
        gate.load_state_dict(state)
    return hook


def _rebuild(stage: Stage, wrapped: TrainerHook, states: list[dict[str, Any]]) -> TrainerHook:
    return with_gates(stage(wrapped), states)
