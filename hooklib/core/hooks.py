"""Hooks: callables of one event that can be piped, named, saved and copied."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, Self, cast

from hooklib.core import arity, html
from hooklib.core.directives import TrainingDirective, actions, save
from hooklib.core.pipes import Head
from hooklib.core.references import portable
from hooklib.core.routing import Routing, Trigger
from hooklib.core.source import name_of, show, show_call
from hooklib.core.state import STATE_METHODS, Holders, Holdings, held_by

if TYPE_CHECKING:
    from hooklib.core.layers import Stage

P = ParamSpec("P")
__tracebackhide__ = True


class TrainerHook(Head, ABC):
    """The base of all hooks. Subclass it for a hook with state, and define `__call__`.

    `trigger` lists the events that call it. `decides` lists the directive fields that it may set, so that
    a loop which cannot obey says so at the start; `()` means that it only watches, and None that it may
    decide anything. A function or method that is annotated `-> None` only watches.

    >>> class Count(TrainerHook):
    ...     trigger = (hl.OptimizerStepCompleted,)
    ...     def __call__(self, event):
    ...         print(event.step)
    >>> Count() | hl.call_every(100)
    Count() | call_every(100)
    """

    trigger: Trigger = ()
    decides: tuple[str, ...] | None = None
    base_hook_name: str
    parameters: dict[str, Any]
    _source: str

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)  # here, so that a subclass need not call any __init__
        self.base_hook_name, self.parameters = cls.__name__, {}
        self._source = show_call(cls.__name__, *args, **kwargs)
        return self

    def __init_subclass__(cls) -> None:
        if cls.__call__ is TrainerHook.__call__ and handlers_of(cls):
            cls.__call__ = call_handlers  # type: ignore[method-assign]

    @abstractmethod
    def __call__(self, event: Any, /) -> Any:
        """React to the event, and perhaps return a directive."""

    def bind(self, transformer: Callable[[Any], Any], /) -> TrainerHook:
        """A new hook: this one through `transformer`, any function from a callable to a callable."""
        from hooklib.core.composition import Transformer

        return Transformer._of(transformer)(self)

    def __or__(self, transformer: Callable[[Any], Any]) -> TrainerHook:
        return self.bind(transformer)

    def state_dict(self) -> dict[str, Any]:
        """The state of the wrapped object and of every gate."""
        return Holdings(self._holders()).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        Holdings(self._holders(), self.base_hook_name).load_state_dict(state)

    def reset(self) -> None:
        Holdings(self._holders()).reset()

    def __repr__(self) -> str:
        return self._source

    def _repr_html_(self) -> str:
        return html.pipeline(self._pipeline(), self.parameters)

    # What pipes and registries build on.

    @property
    def _routing(self) -> Routing:
        return Routing(trigger=tuple(self.trigger), decides=self.decides)

    def _through(self, stage: Stage) -> TrainerHook:
        return stage.around(self)

    def _layers(self) -> Iterator[TrainerHook]:
        """This hook and those inside it, from the outermost to the wrapped one."""
        yield self

    def _pipeline(self) -> list[str]:
        """The source of each step of the pipe."""
        return [repr(self)]

    def _direct(self) -> Callable[[Any], Any]:
        """The cheapest callable that does what this hook does."""
        return self

    def _holders(self) -> Holders:
        """What holds state inside this hook."""
        return {}

    def _companions(self) -> list[TrainerHook]:
        """The handlers that run beside the trigger, ungated."""
        return list(bound_handlers(self, self.base_hook_name).values())

    def _parts(self) -> list[TrainerHook]:
        """The hooks with one trigger each that a registry routes in this one's place."""
        return [self, *self._companions()]

    def _anew(self) -> TrainerHook:
        """The same pipe, with gates of its own, around the same wrapped object."""
        return self

    def _bound_to(self, instance: Any, name: str | None) -> TrainerHook:
        """For a decorated method, the same pipe around `instance`'s method."""
        return self

    @property
    def _lacks_self(self) -> bool:
        return False


def holders(hook: TrainerHook) -> Holders:
    """What holds `hook`'s state, which is the hook itself if its class takes care of that."""
    inherited = [getattr(type(hook), name) is getattr(TrainerHook, name) for name in STATE_METHODS]
    return hook._holders() if all(inherited) else {"wrapped": hook}


def handlers_of(cls: type) -> dict[str, TrainerHook]:
    """The methods of `cls` that carry a trigger, in the order in which they are written."""
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return {
        name: value
        for name, value in members.items()
        if isinstance(value, TrainerHook) and value._lacks_self and value._routing.trigger
    }


def bound_handlers(instance: Any, name: str) -> dict[str, TrainerHook]:
    return {key: method._bound_to(instance, name) for key, method in handlers_of(type(instance)).items()}


def call_handlers(instance: Any, event: Any) -> Any:
    """The `__call__` of a hook that has only handlers."""
    from hooklib.core.dispatch import execute_once

    return execute_once([getattr(instance, name) for name in handlers_of(type(instance))], event)


class Hook(TrainerHook):
    """Wraps a callable of one argument. Works as a decorator.

    >>> @Hook
    ... def show(event):
    ...     print(event)
    >>> show | hl.call_every(3)
    show | call_every(3)
    """

    _arguments: ClassVar[int] = 1

    def __init__(
        self,
        wrapped: Callable[..., Any],
        base_hook_name: str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._check(wrapped)
        self.wrapped = wrapped
        inner = self._inner
        self.base_hook_name = base_hook_name or (inner.base_hook_name if inner else name_of(wrapped))
        self.parameters = {**(inner.parameters if inner else {}), **(parameters or {})}
        if getattr(wrapped, "__annotations__", {}).get("return", ...) in (None, "None") and type(self) is Hook:
            self.decides = ()
        self.trigger = self._routing.trigger
        if type(self) in (Hook, StaticHook):
            self._source = base_hook_name or (repr(inner) if inner else name_of(wrapped))
            self.__doc__ = wrapped.__doc__

    def _check(self, wrapped: Any) -> None:
        if not callable(wrapped):
            raise TypeError(f"A hook is a function of one event, not {show(wrapped)}.")
        if not arity.accepts(wrapped, self._arguments + arity.is_method(wrapped)):
            takes = "one argument, the event" if self._arguments else "no argument"
            raise TypeError(
                f"{name_of(wrapped)} cannot be a {type(self).__name__}, which is called with {takes}. "
                "Take the rest from the event (event.model, event.metrics), or give it with functools.partial."
            )

    def __call__(self, event: Any = None, /) -> Any:
        return self.wrapped(event)

    @property
    def __name__(self) -> str:
        return self.base_hook_name

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: Any, owner: type | None = None) -> TrainerHook:
        if instance is None or not self._lacks_self:
            return self
        bound = self._bound_to(instance, None)
        if bound._holders():  # its gates must count on from one call to the next
            return cast(TrainerHook, vars(instance).setdefault(self._attribute, bound))
        return bound

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "wrapped": portable(self.wrapped)}

    @property
    def _inner(self) -> TrainerHook | None:
        return self.wrapped if isinstance(self.wrapped, TrainerHook) else None

    @property
    def _routing(self) -> Routing:
        return self._inner._routing.implying(*self.trigger) if self._inner else super()._routing

    def _direct(self) -> Callable[[Any], Any]:
        if type(self).__call__ is not Hook.__call__:
            return self
        return self._inner._direct() if self._inner else self.wrapped

    def _holders(self) -> Holders:
        return holders(self._inner) if self._inner else held_by(self.wrapped)

    def _companions(self) -> list[TrainerHook]:
        name = self.base_hook_name
        inner = self._inner._companions() if self._inner else bound_handlers(self.wrapped, name).values()
        return [*inner, *super()._companions()]

    def _layers(self) -> Iterator[TrainerHook]:
        yield self
        if self._inner:
            yield from self._inner._layers()

    def _anew(self) -> TrainerHook:
        if type(self) is Hook and self._inner:
            return Hook(self._inner._anew(), self.base_hook_name, self.parameters)
        return self

    def _bound_to(self, instance: Any, name: str | None) -> TrainerHook:
        bound = type(self)(self.wrapped.__get__(instance), name, self.parameters)
        if getattr(instance, "decides", None) == ():
            bound.decides = ()
        owner, method = name or type(instance).__name__, name_of(self.wrapped)
        bound._source = owner if method.startswith("_") else f"{owner}.{method}"
        return bound

    @property
    def _lacks_self(self) -> bool:
        return self._inner._lacks_self if self._inner else arity.is_method(self.wrapped)


class StaticHook(Hook):
    """Wraps a callable of no argument. Works as a decorator.

    >>> StaticHook(lambda: print("tick"))("any event")
    tick
    """

    _arguments = 0

    def __call__(self, event: Any = None, /) -> Any:
        return self.wrapped()


class Constant(TrainerHook):
    """The hook that always returns one directive."""

    def __init__(self, directive: TrainingDirective, name: str | None = None) -> None:
        self.directive = directive
        self._source = name or repr(directive)
        self.base_hook_name = self._source.partition("(")[0]

    def __call__(self, event: Any = None, /) -> TrainingDirective:
        return self.directive

    @property
    def _routing(self) -> Routing:
        return Routing(decides=tuple(actions(self.directive)))


saving_hook: TrainerHook = Constant(save(), "saving_hook")


def static_hook_class(cls: Callable[P, Callable[[], Any]]) -> Callable[P, StaticHook]:
    """Make a class with `__call__(self)` build static hooks, with its arguments as their `parameters`.

    >>> @static_hook_class
    ... class Say:
    ...     def __init__(self, word, times=1):
    ...         self.text = word * times
    ...     def __call__(self):
    ...         print(self.text)
    >>> Say("ha", times=2).parameters
    {'times': 2, 'args': ('ha',)}
    """
    if not isinstance(cls, type) or not any("__call__" in vars(base) for base in cls.__mro__):
        raise TypeError(f"static_hook_class decorates a class with __call__(self), not {show(cls)}.")

    class Built(StaticHook):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(cls(*args, **kwargs), cls.__name__, kwargs | ({"args": args} if args else {}))

    functools.update_wrapper(Built, cls, updated=())
    cls.__qualname__ += ".__wrapped__"  # where pickle now finds the original class
    return cast(Callable[P, StaticHook], Built)
