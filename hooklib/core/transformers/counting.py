"""The type of `call_every` and `once`, which keeps the signature of a function that is no hook."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from hooklib.core.directives import TrainingDirective
from hooklib.core.events import TrainingEvent
from hooklib.core.hooks.hook import TrainerHook, Transformer

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)
E = TypeVar("E", bound=TrainingEvent)


class Periodic(Protocol[P, R]):
    """A function behind gates. It gives None while they are shut."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R | None: ...

    def __or__(self, transformer: Callable[[Any], Any], /) -> TrainerHook: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(self: Periodic[Concatenate[Any, Q], R], instance: object, owner: type, /) -> Periodic[Q, R]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def reset(self) -> None: ...


class Counting(Transformer):
    @overload
    def __call__(self, target: TrainerHook | TrainingDirective, /) -> TrainerHook: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: Callable[[E], Any] | Callable[[Any, E], Any] | Callable[[], Any], /) -> TrainerHook: ...
    @overload
    def __call__(self, target: Callable[P, R], /) -> Periodic[P, R]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: object, /) -> TrainerHook: ...
    def __call__(self, target: Any, /) -> Any:
        return super().__call__(target)

    def __or__(self, other: Callable[[Any], Any]) -> Transformer:  # type: ignore[override]
        return Transformer(*self._stages) | other
