"""Hooks, pipes and chains, and the handlers that they stand for.

These parts share a file because each needs the others: a hook is piped into a transformer, which makes a hook.
"""

from __future__ import annotations

import functools
import operator
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self, TypeAlias, TypeGuard

import toolz
from attrs import evolve

from hooklib.core.directives import TrainingDirective, actions
from hooklib.core.dispatch.calling import call_as_one
from hooklib.core.dispatch.gate import UserGate
from hooklib.core.dispatch.handler import Handler, Role, Routing, Trigger
from hooklib.core.errors import warn
from hooklib.core.events import ModelReady, RunCompleted, TrainingEvent
from hooklib.core.hooks import declarations, signatures, state
from hooklib.core.hooks.any_call import Arguments, unpacking
from hooklib.core.hooks.pickling import Deferred, portable, public
from hooklib.core.hooks.pipe import Head, Pipe, Stage, as_pipe, through, ungated
from hooklib.core.hooks.state import GateStates, StateTree
from hooklib.core.text import html
from hooklib.core.text.reprs import name_of, show, show_call

HookLike: TypeAlias = object  # a hook, a callable, a directive, or an object with `@on` methods
_FROM_STAGES = {
    "trigger": "Pipe it through on(...).",
    "base_hook_name": "Pipe it through named(...).",
    "decides": "Set it on the hook before you pipe it.",
}
__tracebackhide__ = True


class TrainerHook(Head, ABC):
    """The base of all hooks. Subclass it for a hook with state, and define `__call__`.

    `trigger` lists the events that call it. `decides` lists the directive fields that it may set, so that
    a loop which cannot obey says so at the start; `()` means that it only watches, and None that it may
    decide anything. A function or method that is annotated `-> None` only watches. `changes_weights` says that
    it edits the weights or the gradients itself, and so must run on all ranks alike. `counts_epochs` has a run
    without epochs warn of it. With `rolls_back`, its state goes into snapshots, as an average of the weights must.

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
    _hook_role: Role | None = None
    _hook_metric: str | None = None
    _hook_measures: tuple[str, ...] = ()
    _hook_companions: tuple[TrainerHook, ...] = ()  # which run beside it, as its `@on` methods do
    _hook_priorities: ClassVar[tuple[tuple[type[TrainingEvent], float], ...]] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)  # here, so that a subclass need not call any __init__
        self.base_hook_name = cls.__name__
        self.parameters = {}
        self._source = show_call(cls.__name__, *args, **kwargs)
        return self

    def __init_subclass__(cls, priority: float | Mapping[type[TrainingEvent], float] | None = None) -> None:
        if priority is not None:
            cls._hook_priorities += declarations.priorities(priority)
        if cls.__call__ is TrainerHook.__call__ and marked_methods(cls):
            cls.__call__ = _call_marked_methods  # type: ignore[method-assign]

    @abstractmethod
    def __call__(self, event: Any, /) -> Any:
        """React to the event, and perhaps return a directive."""

    def bind(self, transformer: Callable[[Any], Any], /) -> TrainerHook:
        """A new hook: this one through `transformer`, any function from a callable to a callable."""
        return as_pipe(Transformer, transformer)(self)

    def __or__(self, transformer: Callable[[Any], Any]) -> TrainerHook:
        return self.bind(transformer)

    def declare_metric(self, name: str | None) -> None:
        """Say that this hook watches the metric `name`. Its state is then saved under both their names."""
        self._hook_metric = name

    def state_dict(self) -> dict[str, Any]:
        """The state of the wrapped object and of every gate."""
        return StateTree(_state_inside(self)).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a `state` that `state_dict` gave."""
        StateTree(_state_inside(self), self.base_hook_name).load_state_dict(state)

    def reset(self) -> None:
        """Forget all that has happened. A new run calls this."""
        StateTree(_state_inside(self)).reset()

    def __repr__(self) -> str:
        return self._source

    def _repr_html_(self) -> str:
        return html.pipeline([repr(self)], self.parameters)


class Hook(TrainerHook):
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
    _is_a_method = False  # although its function does not call the first parameter `self`

    def __init__(
        self,
        wrapped: Callable[..., Any],
        base_hook_name: str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._check(wrapped)
        self.wrapped = wrapped
        if isinstance(wrapped, TrainerHook):
            self.base_hook_name = base_hook_name or wrapped.base_hook_name
            self.parameters = {**wrapped.parameters, **(parameters or {})}
            self.trigger = declarations.as_tuple(wrapped.trigger or self.trigger)
            source = repr(wrapped)
        else:
            self.base_hook_name = base_hook_name or name_of(wrapped)
            self.parameters = dict(parameters or {})
            self.trigger = declarations.as_tuple(self.trigger or declarations.trigger_of(wrapped))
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

    def __call__(self, event: Any = None, /) -> Any:
        return self.wrapped(event)

    @property
    def __name__(self) -> str:
        return self.base_hook_name

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name
        if not _is_several(self) and handlers(self)[0].routing.is_placed:
            self._is_a_method = signatures.may_be_method_of(contents(self)[-1], owner)

    def __get__(self, instance: Any, owner: type | None = None) -> TrainerHook:
        if instance is None or not _lacks_self(self):
            return self
        bound = _bound(self, instance, None)
        if _state_inside(bound):  # its gates must count on from one call to the next
            bound = vars(instance).setdefault(self._attribute, bound)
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


class Piped(Hook):
    """A hook and the stages that it is piped through. It is flat: one more `|` makes the tuple longer."""

    def __init__(self, target: TrainerHook, stages: tuple[Stage, ...]) -> None:
        self._target = with_fresh_gates(target)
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
            parameters=toolz.merge(target.parameters, *(one.parameters for one in self._handlers if one.gated)),
            changes_weights=_changes_weights(target),
            __doc__=target.__doc__,
        )
        if _is_several(target):
            self._call: Callable[[Any], Any] = functools.partial(call_as_one, self._handlers)
        else:
            own = self._handlers[0]
            self._call = own.call
            vars(self).update(trigger=own.routing.trigger, decides=own.routing.decides)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._function and self._passes_on(Arguments(args, kwargs)):
            return self._call(Arguments(args, kwargs))
        if len(args) > 1 or kwargs:
            raise TypeError(f"{self!r} is a hook, which is called with one event. For other arguments, use call_every.")
        return self._call(args[0] if args else None)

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
            warn(f"Setting {name} on the pipe {self!r} has no effect on a run. {_FROM_STAGES[name]}")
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
        return html.pipeline(list(map(repr, [self._target, *self._stages])), self.parameters)


class Chain(TrainerHook):
    """Several hooks as one."""

    def __init__(self, members: Iterable[TrainerHook]) -> None:
        self._members = tuple(members)
        self._handlers = [handler for member in self._members for handler in handlers(member)]
        self.base_hook_name = "chain"
        self.parameters = toolz.merge(member.parameters for member in self._members)

    def __call__(self, event: Any = None, /) -> Any:
        return call_as_one(self._handlers, event)

    def __reduce__(self) -> tuple[Any, ...]:
        return Chain, (self._members,)

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self._members))})"

    def _repr_html_(self) -> str:
        return html.stack(repr(self), [member._repr_html_() for member in self._members])


class Methods(TrainerHook):
    """An object all of whose methods carry `@on`. Gates reach `__call__`, or else all but set-up and clean-up."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.base_hook_name = getattr(owner, "base_hook_name", type(owner).__name__)
        if isinstance(owner, TrainerHook):
            self._source = repr(owner)
            self.parameters = dict(owner.parameters)
            owner_state = _state_of(owner)
        else:
            self._source = f"{self.base_hook_name}()"
            owner_state = state.state_in(owner)
        methods = marked_methods(type(owner))
        never_gated: list[Handler] = []
        gated: list[Handler] = []
        for name, method in methods.items():
            own = handlers(_bound(method, owner, self.base_hook_name))
            is_set_up = bool(method.trigger) and {*method.trigger} <= {ModelReady, RunCompleted}
            if name != "__call__" and ("__call__" in methods or is_set_up):
                never_gated += ungated(own)
            else:
                gated += own
        self._handlers = [evolve(handler, owner_state=owner_state) for handler in never_gated + gated]
        if _changes_weights(self):
            self._handlers = [handler.rerouted(changes_weights=True) for handler in self._handlers]

    def __call__(self, event: Any = None, /) -> Any:
        return call_as_one(self._handlers, event)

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
    if type(value) is Hook and _has_only_marked_methods(value.wrapped):
        return Methods(value.wrapped)
    if _has_only_marked_methods(value):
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
    if not callable(value):
        raise TypeError(f"A hook is a function of one event, or a directive, not {show(value)}.")
    return Hook(value) if signatures.wants_event(value) else StaticHook(value)


def as_hooks(values: Any) -> list[TrainerHook]:
    """One hook, or lists and registries of them, as a flat list."""
    if callable(values) or isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        hook = as_hook(values)
        for part in contents(hook):
            if isinstance(part, AnyFunction):
                Hook(part.wrapped)  # which says why it is none
        return [hook]
    return [hook for value in values for hook in as_hooks(value)]


def _is_no_hook(value: Any) -> bool:
    """Whether it is a function that takes neither one event nor nothing."""
    is_function = callable(value) and not isinstance(value, type) and not signatures.lacks_parentheses(value)
    return is_function and not _has_only_marked_methods(value) and not signatures.fits_a_hook(value)


def _function_of(hook: TrainerHook) -> Callable[..., Any] | None:
    """The user's own, if the hook only wraps that."""
    if isinstance(hook, Hook) and type(hook) in (Hook, StaticHook, AnyFunction):
        return None if isinstance(hook.wrapped, TrainerHook) else hook.wrapped
    return None


# From hooks to handlers


def handlers(hook: TrainerHook) -> list[Handler]:
    """What a table routes in this hook's place. Unless it is several, its own call is first, then its `@on` methods."""
    if isinstance(hook, Piped | Chain | Methods):
        return hook._handlers
    name = hook.base_hook_name
    own = Handler(
        name=name,
        call=hook,
        routing=_routing_of(hook),
        source=(repr(hook),),
        parameters=hook.parameters,
        state=_state_of(hook),
    )
    if not isinstance(hook, Hook):
        companions = ungated(toolz.mapcat(handlers, hook._hook_companions))
        return [own, *marked_handlers(hook, name), *(evolve(one, name=name) for one in companions)]
    only_wraps = type(hook).__call__ is Hook.__call__  # so it is passed by, and costs nothing
    if not _is_single(hook.wrapped):
        own = evolve(own, call=hook.wrapped) if only_wraps else own
        return [own, *marked_handlers(hook.wrapped, name), *marked_handlers(hook, name)]
    inner, *methods = handlers(hook.wrapped)
    own = evolve(own, routing=inner.routing.implying(*own.routing.trigger), call=inner.call if only_wraps else hook)
    own = own.rerouted(changes_weights=_changes_weights(hook))
    if _keeps_its_own_state(hook):
        own = evolve(own, gates=inner.gates, gates_in_state=len(inner.gates))
    else:
        own = evolve(own, gates=inner.gates, gates_in_state=inner.gates_in_state, state=inner.state)
    return [own, *methods, *marked_handlers(hook, name)]


def _routing_of(hook: TrainerHook) -> Routing:
    routing = Routing(
        trigger=declarations.as_tuple(hook.trigger),
        role=hook._hook_role,
        metric=hook._hook_metric,
        priorities=hook._hook_priorities,
        decides=hook.decides,
        changes_weights=_changes_weights(hook),
        counts_epochs=hook.counts_epochs is True,
        rolls_back=hook.rolls_back is True,
        measures=hook._hook_measures,
    )
    if not isinstance(hook, Hook) or _is_single(hook.wrapped):
        return routing
    if isinstance(hook.wrapped, TrainerHook):  # several hooks, which route each event among themselves
        members = handlers(hook.wrapped)
        kinds = dict.fromkeys(need for member in members for need in member.needs if isinstance(need, type))
        is_routed = any(member.routing.trigger for member in members) and not routing.is_placed
        return evolve(routing, trigger=tuple(kinds), optional=True) if is_routed else routing
    decides = declarations.decides_of(hook.wrapped) if hook.decides is None else hook.decides
    return evolve(routing.implying(*declarations.trigger_of(hook.wrapped)), decides=decides)


def _changes_weights(hook: TrainerHook) -> bool:
    return any(getattr(one, "changes_weights", None) is True for one in contents(hook))


def with_fresh_gates(hook: TrainerHook) -> TrainerHook:
    """The same pipe around the same objects, with gates of its own that start from nothing."""
    if isinstance(hook, Piped):
        return piped(hook._target, hook._stages)
    if isinstance(hook, Chain):
        return Chain(map(with_fresh_gates, hook._members))
    if isinstance(hook, Methods):
        return Methods(hook._owner)
    if type(hook) is Hook and isinstance(hook.wrapped, TrainerHook):
        return Hook(with_fresh_gates(hook.wrapped), hook.base_hook_name, hook.parameters)
    return hook


def contents(value: Any) -> list[Any]:
    """A hook, and all the hooks and objects that it wraps, from the outside in."""
    if isinstance(value, Chain):
        return [value, *toolz.mapcat(contents, value._members)]
    if isinstance(value, Piped):
        return [value, *contents(value._target)]
    if isinstance(value, Methods):
        return [value, value._owner]
    return [value, *contents(value.wrapped)] if isinstance(value, Hook) else [value]


def _is_several(hook: TrainerHook) -> bool:
    return isinstance(hook._target if isinstance(hook, Piped) else hook, Chain | Methods)


def _is_single(value: Any) -> TypeGuard[TrainerHook]:
    return isinstance(value, TrainerHook) and not _is_several(value)


# State


def _keeps_its_own_state(hook: TrainerHook) -> bool:
    return any(getattr(type(hook), name) is not getattr(TrainerHook, name) for name in state.STATE_METHODS)


def _state_of(hook: TrainerHook) -> Mapping[str, Any]:
    return {"wrapped": hook} if _keeps_its_own_state(hook) else _state_inside(hook)


def _state_inside(hook: TrainerHook) -> Mapping[str, Any]:
    if _is_several(hook):
        return state.state_of(handlers(hook)).branches
    if isinstance(hook, Piped):
        return state.branches_of(handlers(hook)[0])
    if not isinstance(hook, Hook):
        return {}
    return _state_of(hook.wrapped) if isinstance(hook.wrapped, TrainerHook) else state.state_in(hook.wrapped)


# Methods that are marked with `@on` or `@around`


def marked_methods(cls: type) -> dict[str, Hook]:
    """By name, in the order in which they are written."""
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return {name: value for name, value in members.items() if _is_marked(value)}


def marked_handlers(instance: Any, name: str) -> list[Handler]:
    """The handlers of an object's marked methods, which run beside its own call, ungated."""
    methods = marked_methods(type(instance)).values()
    return ungated(handler for method in methods for handler in handlers(_bound(method, instance, name)))


def _is_marked(value: Any) -> bool:
    return isinstance(value, Hook) and _lacks_self(value) and handlers(value)[0].routing.is_placed


def _lacks_self(hook: Hook) -> bool:
    return hook._is_a_method or (not _is_several(hook) and signatures.is_method(contents(hook)[-1]))


def _has_only_marked_methods(value: Any) -> bool:
    call = next((vars(base)["__call__"] for base in type(value).__mro__ if "__call__" in vars(base)), None)
    has_no_plain_call = call is None or call is _call_marked_methods or _is_marked(call)
    return has_no_plain_call and bool(marked_methods(type(value)))


def _bound(method: Any, instance: Any, name: str | None) -> TrainerHook:
    """A decorated method's pipe, around `instance`'s own method."""
    if isinstance(method, Piped):
        return piped(_bound(method._target, instance, name), method._stages)
    function = method.wrapped.__get__(instance)
    kind = StaticHook if type(method) is Hook and not signatures.accepts(function, 1) else type(method)
    bound: Hook = kind(function, name, method.parameters)
    if getattr(instance, "decides", None) == ():
        bound.decides = ()
    owner = name or type(instance).__name__
    own_name = name_of(method.wrapped)
    bound._source = owner if own_name.startswith("_") else f"{owner}.{own_name}"
    return bound


def _call_marked_methods(instance: Any, event: Any) -> Any:
    """The `__call__` of a subclass that defines none."""
    methods = [getattr(instance, name) for name in marked_methods(type(instance))]
    return call_as_one(toolz.mapcat(handlers, methods), event)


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
        own = [] if _is_several(made) else handlers(made)
        if isinstance(made, Piped) and contents(made)[1] is handed:  # it used hooklib's transformers
            routing = through(made._stages, [evolve(inner, gates=())])[0].routing
        else:
            routing = inner.routing.implying(*made.trigger)
        declared = getattr(result.wrapped if type(result) is Hook else result, "parameters", None)
        gate: Any = inner.gates[-1]
        gate.nested = own[0].every_gate() if own else []
        super().__init__(_state_of(made))
        self._made = made
        self.routing = evolve(routing, decides=None)
        self.parameters = toolz.merge(inner.parameters, made.parameters, declared if type(declared) is dict else {})
        self.methods = own[1:]
