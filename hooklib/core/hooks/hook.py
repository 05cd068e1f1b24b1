"""Hooks, pipes and chains. They share a file because a hook is piped into a transformer, which makes a hook."""

from __future__ import annotations

import functools
import operator
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self, TypeAlias, cast
from weakref import WeakSet

import toolz
from attrs import evolve

from hooklib.core import checks, habits
from hooklib.core.directives import TrainingDirective, actions
from hooklib.core.dispatch.calling import call_as_one
from hooklib.core.dispatch.handler import Gate, Handler, Trigger, UserGate, title
from hooklib.core.events import ModelReady, RunCompleted, TrainingEvent
from hooklib.core.hooks import signatures, state
from hooklib.core.hooks.handlers import (
    AnyHook,
    Composed,
    Wrapper,
    as_tuple,
    call_marked_methods,
    changes_weights,
    contents,
    handlers,
    has_only_marked_methods,
    hook_state,
    lacks_self,
    marked_methods,
    priorities,
    state_inside,
    trigger_of,
)
from hooklib.core.hooks.pickling import Deferred, portable, public
from hooklib.core.hooks.pipe import Head, Pipe, Stage, as_pipe, through, ungated
from hooklib.core.hooks.signatures import Arguments, unpacking
from hooklib.core.hooks.state import GateStates, StateTree
from hooklib.core.text import html
from hooklib.core.text.reprs import name_of, show, show_call

HookLike: TypeAlias = object  # a hook, a callable, a directive, or an object with `@on` methods
_MOST_HOOKS = 100_000
_FROM_STAGES = {
    "trigger": "Pipe it through on(...).",
    "base_hook_name": "Pipe it through named(...).",
    "decides": "Set it on the hook before you pipe it.",
}
__tracebackhide__ = True


class TrainerHook(AnyHook, ABC):
    """The base of all hooks. Subclass it for a hook with state, and define `__call__`.

    `trigger` lists the events that call it. `decides` lists the directive fields that it may set, so that
    a loop which cannot obey says so at the start; `()` means that it only watches, and None that it may
    decide anything. A function or method that is annotated `-> None` only watches. `changes_weights` says that
    it edits the weights or the gradients itself, and so must run on all ranks alike. `counts_epochs` has a run
    without epochs refuse it. With `rolls_back`, its state goes into snapshots, as an average of the weights must.

    Its repr is the call that built it, unless you define `__repr__`. A class can give its hooks a priority,
    as in `class Logger(TrainerHook, priority={MetricsReported: math.inf})`.

    >>> class Count(TrainerHook):
    ...     trigger = (hl.OptimizerStepCompleted,)
    ...     def __call__(self, event):
    ...         print(event.step)
    >>> Count() | hl.call_every(100)
    Count() | call_every(100)
    """

    trigger: Trigger = ()
    decides: tuple[str, ...] | None = None
    changes_weights: bool = False
    counts_epochs: bool = False
    rolls_back: bool = False
    base_hook_name: str
    parameters: dict[str, Any]
    _source: str
    _hook_depth = 0  # of the chains in it

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        habits.check_keywords(cls.__init__, cls.__name__, kwargs)
        self = super().__new__(cls)  # here, so that a subclass need not call any __init__
        self.base_hook_name = cls.__name__
        self.parameters = {}
        self._source = show_call(cls.__name__, *args, **kwargs)
        return self

    def __init_subclass__(cls, priority: float | Mapping[type[TrainingEvent], float] | None = None) -> None:
        if priority is not None:
            cls._hook_priorities += priorities(priority)
        if cls.__call__ is TrainerHook.__call__ and marked_methods(cls):
            cls.__call__ = call_marked_methods  # type: ignore[method-assign]

    @abstractmethod
    def __call__(self, event: Any, /) -> Any:
        """React to the event, and perhaps return a directive."""

    def bind(self, transformer: Callable[[Any], Any], /) -> TrainerHook:
        """A new hook: this one through `transformer`, any function from a callable to a callable."""
        return as_pipe(Transformer, transformer)(self)

    def __or__(self, transformer: Callable[[Any], Any]) -> Self:
        return cast(Self, self.bind(transformer))  # a pipe has the attributes of what it wraps

    def declare_metric(self, name: str | None) -> None:
        """Say that this hook watches the metric `name`. Its state is then saved under both their names."""
        self._hook_metric = name

    def __repr__(self) -> str:
        return self._source

    def _repr_html_(self) -> str:
        return html.pipeline([repr(self)], self.parameters, self._hook_standing())

    def _hook_standing(self) -> list[str]:
        """Its state in words, for its notebook view."""
        return []


class Hook(Wrapper, TrainerHook):
    """Wraps a callable of one argument, the event. Works as a decorator.

    Args:
        wrapped: The callable.
        base_hook_name: The hook's name in the journal, in errors and in checkpoints. By default the callable's.
        parameters: Values that describe the hook, for its notebook view.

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
        self.wrapped: Callable[..., Any] = wrapped
        if isinstance(wrapped, TrainerHook):
            self.base_hook_name = base_hook_name or wrapped.base_hook_name
            self.parameters = {**wrapped.parameters, **(parameters or {})}
            self.trigger = as_tuple(wrapped.trigger or self.trigger)
            source = repr(wrapped)
        else:
            self.base_hook_name = base_hook_name or name_of(wrapped)
            self.parameters = dict(parameters or {})
            self.trigger = as_tuple(self.trigger or trigger_of(wrapped))
            source = name_of(wrapped)
        if type(self) is Hook and signatures.returns_none(wrapped):
            self.decides = ()
        if type(self) in (Hook, StaticHook, AnyFunction):
            self._source = base_hook_name or source
            self.__doc__ = wrapped.__doc__

    def _check(self, wrapped: Any) -> None:
        if not callable(wrapped):
            raise TypeError(f"A hook is a function of one event, not {show(wrapped)}.")
        if not signatures.accepts_once_bound(wrapped, self._arguments):
            takes = "one argument, the event" if self._arguments else "no argument"
            raise TypeError(
                f"{name_of(wrapped)} cannot be a {type(self).__name__}, which is called with {takes}. "
                "Take the rest from the event (event.model, event.metrics), or give it with functools.partial."
            )

    @property
    def __name__(self) -> str:
        return self.base_hook_name

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name
        if not self._hook_is_several and handlers(self)[0].routing.is_placed:
            self._is_a_method = signatures.may_be_method_of(contents(self)[-1], owner)

    def __get__(self, instance: Any, owner: type | None = None) -> TrainerHook:
        if instance is None or not lacks_self(self):
            return self
        bound = self._hook_bound(instance, None)
        if state_inside(bound):  # its gates must count on from one call to the next
            bound = vars(instance).setdefault(self._attribute, bound)
        return bound

    def _hook_bound(self, instance: Any, name: str | None) -> TrainerHook:
        function = self.wrapped.__get__(instance)
        kind = StaticHook if type(self) is Hook and not signatures.accepts(function, 1) else type(self)
        bound: Hook = kind(function, name, self.parameters)
        if getattr(instance, "decides", None) == ():
            bound.decides = ()
        owner = name or type(instance).__name__
        method_name = name_of(self.wrapped)
        bound._source = owner if method_name.startswith("_") else f"{owner}.{method_name}"
        return bound

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "wrapped": portable(self.wrapped)}


class StaticHook(Hook):
    """Wraps a callable of no argument. Works as a decorator.

    Args:
        wrapped: The callable.
        base_hook_name: The hook's name in the journal, in errors and in checkpoints. By default the callable's.
        parameters: Values that describe the hook, for its notebook view.

    >>> StaticHook(lambda: print("tick"))("any event")
    tick
    """

    _arguments = 0

    def __call__(self, event: Any = None, /) -> Any:
        return self.wrapped()


class AnyFunction(Hook):
    """A function of other arguments than an event. It can be periodic, but no run can call it."""

    def _check(self, wrapped: Any) -> None:
        """Any callable will do."""


class DirectiveHook(TrainerHook):
    """The hook that always returns one directive."""

    def __init__(self, directive: TrainingDirective, name: str | None = None) -> None:
        self.directive = directive
        self._source = name or repr(directive)
        self.base_hook_name = self._source.partition("(")[0]

    def __call__(self, event: Any = None, /) -> TrainingDirective:
        return self.directive

    @property
    def decides(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(actions(self.directive))


class Piped(Composed, Hook):
    """A hook and the stages that it is piped through. It is flat: one more `|` makes the tuple longer."""

    def __init__(self, target: TrainerHook, stages: tuple[Stage, ...]) -> None:
        self._target = with_fresh_gates(target)
        self._copies: WeakSet[Gate] = WeakSet()  # the last gates of the copies that runs have made of it
        self._stages = stages
        before = handlers(self._target)
        self._function = _function_of(self._target) if any(stage.counts_calls for stage in stages) else None
        if self._function:
            before = [evolve(before[0], call=unpacking(before[0].call, self._function)), *before[1:]]
        self._handlers = through(stages, before)
        names = {handler.name for handler in self._handlers}
        renamed = len(names) == 1 and names != {handler.name for handler in before}
        vars(self).update(
            base_hook_name=names.pop() if renamed else target.base_hook_name,
            parameters=toolz.merge(
                target.parameters, *(handler.parameters for handler in self._handlers if handler.gated)
            ),
            changes_weights=changes_weights(target),
            __doc__=target.__doc__,
        )
        if target._hook_is_several:
            self._call: Callable[[Any], Any] = functools.partial(call_as_one, self._handlers)
        else:
            main = self._handlers[0]
            self._call = main.call
            vars(self).update(trigger=main.routing.trigger, decides=main.routing.decides)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._function and self._passes_on(Arguments(args, kwargs)):
            return self._call(Arguments(args, kwargs))
        if len(args) > 1 or kwargs:
            raise TypeError(f"{self!r} is a hook, which is called with one event. For other arguments, use call_every.")
        return self._call(args[0] if args else None)

    @property
    def _hook_is_several(self) -> bool:  # type: ignore[override]
        return self._target._hook_is_several

    def _hook_contents(self) -> list[Any]:
        return contents(self._target)

    def _hook_bound(self, instance: Any, name: str | None) -> TrainerHook:
        assert isinstance(self._target, Hook)
        return piped(self._target._hook_bound(instance, name), self._stages)

    def _passes_on(self, call: Arguments) -> bool:
        if isinstance(self._target, AnyFunction) or len(call.args) > 1 or call.kwargs:
            return True
        if not call.args or isinstance(call.args[0], TrainingEvent):
            return False
        return isinstance(self._target, StaticHook) and call.fit(self._target.wrapped)

    @property
    def wrapped(self) -> TrainerHook:  # type: ignore[override]
        """The pipe without its last stage."""
        if len(self._stages) == 1:
            return self._target
        return piped(self._target, self._stages[:-1], state.gate_states(self._handlers))

    def __getattr__(self, name: str) -> Any:
        """The public attributes of what it wraps."""
        owners = self._owners_of(name)
        if not owners:
            raise AttributeError(f"Neither this pipe nor what it wraps has the attribute {name!r}.", name=name)
        return getattr(owners[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FROM_STAGES and "_stages" in vars(self) and value != getattr(self, name):
            raise AttributeError(
                f"Setting {name} on the pipe {self!r} would have no effect on a run. {_FROM_STAGES[name]}"
            )
        is_own = name in vars(self) or hasattr(type(self), name)
        owners = [] if is_own else self._owners_of(name)
        if owners:
            setattr(owners[0], name, value)
        else:
            super().__setattr__(name, value)

    def _owners_of(self, name: str) -> list[Any]:
        if name.startswith("_") or "_target" not in vars(self):
            return []
        inside = [self._target] if isinstance(self._target, Chain) else contents(self._target)
        return [owner for owner in inside if hasattr(owner, name)]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, (Transformer(*self._stages), self._target), state.gate_states(self._handlers)

    def __setstate__(self, gate_states: GateStates) -> None:
        state.load_gate_states(self._handlers, gate_states)

    def __repr__(self) -> str:
        return " | ".join(map(repr, [self._target, *self._stages]))

    def _repr_html_(self) -> str:
        needs = dict.fromkeys(title(need) for handler in self._handlers if handler.gated for need in handler.needs)
        notes = [f"runs at {', '.join(needs)}", *self._target._hook_standing()]
        return html.pipeline(list(map(repr, [self._target, *self._stages])), self.parameters, notes)


class Chain(Composed, TrainerHook):
    """Several hooks as one."""

    def __init__(self, members: Iterable[TrainerHook]) -> None:
        self._members = tuple(members)
        self._hook_depth = 1 + max(
            (getattr(member, "_target", member)._hook_depth for member in self._members), default=0
        )
        checks.depth("This chain", self._hook_depth, "Give all its hooks to one chain.")
        self._handlers = [handler for member in self._members for handler in handlers(member)]
        self.base_hook_name = "chain"
        self.parameters = toolz.merge(member.parameters for member in self._members)

    def __call__(self, event: Any = None, /) -> Any:
        return call_as_one(self._handlers, event)

    def _hook_contents(self) -> list[Any]:
        return list(toolz.mapcat(contents, self._members))

    def __reduce__(self) -> tuple[Any, ...]:
        return Chain, (self._members,)

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self._members))})"

    def _repr_html_(self) -> str:
        return html.stack(repr(self), [member._repr_html_() for member in self._members])


class Methods(Composed, TrainerHook):
    """An object all of whose methods carry `@on`. Gates reach `__call__`, or else all but set-up and clean-up."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.base_hook_name = getattr(owner, "base_hook_name", type(owner).__name__)
        if isinstance(owner, TrainerHook):
            self._source = repr(owner)
            self.parameters = dict(owner.parameters)
            owner_state = hook_state(owner)
        else:
            self._source = f"{self.base_hook_name}()"
            owner_state = state.state_in(owner)
        methods = marked_methods(type(owner))
        never_gated: list[Handler] = []
        gated: list[Handler] = []
        for name, method in methods.items():
            bound = handlers(method._hook_bound(owner, self.base_hook_name))
            is_set_up = bool(method.trigger) and {*method.trigger} <= {ModelReady, RunCompleted}
            if name != "__call__" and ("__call__" in methods or is_set_up):
                never_gated += ungated(bound)
            else:
                gated += bound
        self._handlers = [evolve(handler, owner_state=owner_state) for handler in never_gated + gated]
        if changes_weights(self):
            self._handlers = [handler.rerouted(changes_weights=True) for handler in self._handlers]

    def __call__(self, event: Any = None, /) -> Any:
        return call_as_one(self._handlers, event)

    def _hook_contents(self) -> list[Any]:
        return [self._owner]

    def __reduce__(self) -> tuple[Any, ...]:
        return Methods, (self._owner,), state.gate_states(self._handlers)

    def __setstate__(self, gate_states: GateStates) -> None:
        state.load_gate_states(self._handlers, gate_states)


class Transformer(Pipe[TrainerHook]):
    """A function from hook to hook that works with `|`, as a decorator and in `toolz.pipe`.

    Args:
        stages: Functions from a callable to a callable, which are applied from left to right.
    """

    def __init__(self, *stages: Stage | Callable[[Any], Any]) -> None:
        super().__init__(*(stage if isinstance(stage, Stage) else self._stage(stage) for stage in stages))

    def __call__(self, target: Any, /) -> TrainerHook:
        may_be_any = bool(self._stages) and self._stages[0].counts_calls
        hook = AnyFunction(target) if may_be_any and _is_no_hook(target) else as_hook(target)
        counts = state.gate_states(handlers(hook))
        if isinstance(hook, Piped):
            return piped(hook._target, (*hook._stages, *self._stages), counts)
        return piped(hook, self._stages, counts) if self._stages else hook

    @staticmethod
    def _stage(function: Callable[[Any], Any]) -> Stage:
        return Stage("transformer", (function,), {}, functools.partial(_apply_users_transformer, function))

    @property
    def __wrapped__(self) -> Any:
        """The function that `@transformer` decorated."""
        match self._stages:
            case [Stage(name="transformer", args=[function])]:
                return function
        raise AttributeError("__wrapped__")

    def __reduce__(self) -> tuple[Any, ...]:
        empty = Deferred(operator.call, public("Transformer"))
        return functools.reduce, (operator.or_, [stage.recipe() for stage in self._stages], empty)


def piped(target: TrainerHook, stages: tuple[Stage, ...], gate_states: GateStates | None = None) -> Piped:
    """A new pipe, of the class that its last stage asks for. Its gates start afresh, or from `gate_states`."""
    kind: Any = stages[-1].hook_class or Piped
    hook: Piped = kind.__new__(kind)
    Piped.__init__(hook, target, stages)
    if gate_states:
        state.load_gate_states(handlers(hook), gate_states)
    return hook


def as_hook(value: HookLike) -> TrainerHook:
    """Whatever is accepted in place of a hook, as a hook."""
    if type(value) is Hook and has_only_marked_methods(value.wrapped):
        return Methods(value.wrapped)
    if has_only_marked_methods(value):
        return Methods(value)
    if isinstance(value, TrainerHook):
        return value
    if isinstance(value, TrainingDirective):
        return DirectiveHook(value)
    if isinstance(value, Mapping) and "type" in value:
        hook: TrainerHook = pkgutil.resolve_name("hooklib:from_config")([value])[0]  # which knows all types
        return hook
    if isinstance(value, Pipe):
        raise TypeError(f"{value!r} is a transformer, not a hook. Pipe a hook into it: my_hook | {value!r}.")
    if isinstance(value, type) or signatures.lacks_parentheses(value):
        raise TypeError(f"{show(value)} builds a hook but is not one. Call it: {show(value)}(...).")
    if (isinstance(value, Head) and not isinstance(value, AnyHook)) or habits.is_a_scheduler(value):
        raise TypeError(habits.advice(type(value).__name__, "a scheduler as a hook"))
    if not callable(value):
        raise TypeError(f"A hook is a function of one event, or a directive, not {show(value)}.")
    return Hook(value) if signatures.wants_event(value) else StaticHook(value)


def as_hooks(values: Any, depth: int = 0) -> list[TrainerHook]:
    """One hook, or lists and registries of them, as a flat list."""
    if callable(values) or isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        hook = as_hook(values)
        for part in contents(hook):
            if isinstance(part, AnyFunction):
                Hook(part.wrapped)  # which says why it is none
        return [hook]
    checks.depth("The list of hooks", depth, "See that it does not contain itself.")
    listed = checks.listed("The iterator of hooks", values, _MOST_HOOKS)
    return [hook for value in listed for hook in as_hooks(value, depth + 1)]


def _is_no_hook(value: Any) -> bool:
    """Whether it is a function that takes neither one event nor nothing."""
    is_function = callable(value) and not isinstance(value, type) and not signatures.lacks_parentheses(value)
    return is_function and not has_only_marked_methods(value) and not signatures.fits_a_hook(value)


def _function_of(hook: TrainerHook) -> Callable[..., Any] | None:
    """The user's own, if the hook only wraps that."""
    if isinstance(hook, Hook) and type(hook) in (Hook, StaticHook, AnyFunction):
        return None if isinstance(hook.wrapped, TrainerHook) else hook.wrapped
    return None


def with_fresh_gates(hook: TrainerHook) -> TrainerHook:
    """The same pipe around the same objects, with gates of its own that start from nothing."""
    if isinstance(hook, Piped):
        copied = piped(hook._target, hook._stages)
        copied._copies = hook._copies
        hook._copies.update(handler.gates[-1] for handler in handlers(copied) if handler.gated and handler.gates)
        return copied
    if isinstance(hook, Chain):
        return Chain(map(with_fresh_gates, hook._members))
    if isinstance(hook, Methods):
        return Methods(hook._owner)
    if type(hook) is Hook and isinstance(hook.wrapped, TrainerHook):
        return Hook(with_fresh_gates(hook.wrapped), hook.base_hook_name, hook.parameters)
    return hook


# Users' transformers


def _apply_users_transformer(function: Callable[[Any], Any], handler: Handler) -> list[Handler]:
    gate = UserGate()
    inner = handler.behind(gate)
    result = gate.state[name_of(function)] = _Transformed(function, inner)
    outer = evolve(inner, call=result.call, routing=result.routing, parameters=result.parameters)
    return [outer, *result.methods]


class _Transformed(StateTree):
    """What a user's function has made of a handler. A reset applies it again, which also clears its closure."""

    def __init__(self, function: Callable[[Any], Any], inner: Handler) -> None:
        self._function = function
        self._inner = inner
        self._apply()

    def call(self, event: Any) -> Any:
        return self._made(event)

    def reset(self) -> None:
        self._apply()
        super().reset()

    def _apply(self) -> None:
        inner = self._inner
        handed = Hook(lambda event: inner.call(event), inner.name)
        handed.trigger = inner.routing.trigger
        result = self._function(handed)
        if not callable(result):
            raise TypeError(f"The transformer {name_of(self._function)} must return a callable, not {result!r}.")
        made = as_hook(result)
        made_handlers = [] if made._hook_is_several else handlers(made)
        if isinstance(made, Piped) and contents(made)[1] is handed:  # it used hooklib's transformers
            routing = through(made._stages, [evolve(inner, gates=())])[0].routing
        else:
            routing = inner.routing.implying(*made.trigger)
        declared = getattr(result.wrapped if type(result) is Hook else result, "parameters", None)
        gate: Any = inner.gates[-1]
        gate.nested = made_handlers[0].every_gate() if made_handlers else []
        super().__init__(hook_state(made))
        self._made = made
        self.routing = evolve(routing, decides=None)
        self.parameters = toolz.merge(inner.parameters, made.parameters, declared if type(declared) is dict else {})
        self.methods = made_handlers[1:]
