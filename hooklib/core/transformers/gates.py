"""Gates: transformers that decide whether a hook is called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from attrs import evolve

from hooklib.core import checks
from hooklib.core.directives import TrainingDirective
from hooklib.core.dispatch.handler import Call, Gate, Handler, Routing, opening_of
from hooklib.core.events import TrainingEvent
from hooklib.core.habits import knows_habits
from hooklib.core.hooks.handlers import marked_handlers
from hooklib.core.hooks.hook import TrainerHook, Transformer
from hooklib.core.hooks.pipe import Stage
from hooklib.core.hooks.state import Memory
from hooklib.core.text.reprs import given, show_call
from hooklib.core.transformers import conditions
from hooklib.core.transformers.conditions import Condition, Predicate

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R", covariant=True)
E = TypeVar("E", bound=TrainingEvent)
__tracebackhide__ = True


def when(condition: Predicate) -> Transformer:
    """Call the hook when `condition` holds: a predicate of the event, or a metric condition such as `improved()`.

    >>> shout = print | when(lambda word: word.isupper())
    >>> shout("quiet"), shout("LOUD")
    LOUD
    (None, None)
    """
    conditions.check_predicate("when", condition)

    def apply(handler: Handler) -> list[Handler]:
        private = conditions.own_copy(condition)
        if isinstance(private, Condition):
            handler = handler.implying(*private.trigger).rerouted(metric=handler.routing.metric or private.metric_key)
        methods = [
            method for part in conditions.simple_parts(private) for method in marked_handlers(part, handler.name)
        ]
        return [handler.behind(_When(private)), *methods]

    return Transformer(Stage("when", (condition,), {}, apply))


def since(condition: Predicate) -> Transformer:
    """Call the hook once `condition` has held, and from then on. The hook keeps its trigger.

    A metric condition is checked at its own rows, and a plain predicate at the hook's events.

    >>> hl.replay([hl.scale_lr(0.5) | since(hl.below("loss", 3))], {"loss": [4, 2, 5, 5]})["lr"]
    [1.0, 1.0, 0.5, 0.25]
    """
    conditions.check_predicate("since", condition)

    def apply(handler: Handler) -> list[Handler]:
        private = conditions.own_copy(condition)
        gate = _Since(private)
        methods = [
            method for part in conditions.simple_parts(private) for method in marked_handlers(part, handler.name)
        ]
        if isinstance(private, Condition):
            routing = Routing(trigger=private.trigger, decides=())
            methods.append(Handler(name=handler.name, call=gate.look, routing=routing, source=(repr(private),)))
        return [handler.behind(gate), *methods]

    return Transformer(Stage("since", (condition,), {}, apply))


@knows_habits
def after(*, epoch: int | None = None, step: int | None = None) -> Transformer:
    """Call the hook only from some point on.

    Args:
        epoch: The hook runs in later epochs than this.
        step: The hook runs once more updates than this have been applied.

    >>> hl.replay([hl.stop() | after(epoch=2)], {"loss": [4, 3, 2, 1]})["epoch"]
    [1, 2, 3]
    """
    return _window("after", given(epoch=epoch, step=step))


@knows_habits
def until(*, epoch: int | None = None, step: int | None = None) -> Transformer:
    """Call the hook only up to some point.

    Args:
        epoch: The last epoch in which the hook runs.
        step: The hook runs as long as no more updates than this have been applied.

    >>> hl.replay([hl.scale_lr(0.5) | until(epoch=2)], {"loss": [4, 3, 2, 1]})["lr"]
    [1.0, 0.5, 0.25, 0.25]
    """
    return _window("until", given(epoch=epoch, step=step))


@knows_habits
def once() -> Counting:
    """Call the hook until the wrapped function has run once, whatever gates lie between.

    >>> first = print | hl.call_every(2) | once()
    >>> for number in range(1, 7):
    ...     first(number)
    2
    """
    return Counting(Stage("once", (), {}, lambda handler: [handler.behind(_Once(handler.gates))], counts_calls=True))


def _window(name: str, limits: dict[str, int]) -> Transformer:
    if not limits:
        raise TypeError(f"{name} needs an epoch or a step, as in {name}(epoch=3).")
    limits = {unit: checks.whole_number(f"{name}'s {unit}", limit) for unit, limit in limits.items()}
    return Transformer(Stage(name, (), limits, lambda handler: [handler.behind(_Window(name, limits))]))


class _When(Gate):
    runs_users_code = True

    def __init__(self, condition: Predicate) -> None:
        super().__init__()
        self._condition = condition
        self.predicates = [part for part in conditions.simple_parts(condition) if not isinstance(part, Condition)]
        key = "when" if hasattr(condition, "state_dict") else "unsaved"  # equal keys are numbered
        if hasattr(condition, "state_dict") or hasattr(condition, "reset"):
            self.state[key] = conditions.state_holder(condition)

    def opens(self, event: Any) -> bool:
        return bool(self._condition(event))

    def in_place_of_epochs(self, needs: Sequence[Any]) -> str | None:
        if any(getattr(part, "counts_epochs", False) for part in conditions.simple_parts(self._condition)):
            return "Leave its epoch out, and add | after(step=...)."
        return None

    def guard(self, call: Call) -> Call:
        guarded = super().guard(call)
        condition = self._condition
        if not isinstance(condition, Condition):
            return guarded

        def explained(event: Any) -> Any:
            result = guarded(event)
            if isinstance(result, TrainingDirective) and (condition.always_explains or not result.reason):
                return evolve(result, reason=": ".join(filter(None, [result.reason, self._explain(condition)])) or None)
            return result

        return explained

    def _explain(self, condition: Condition) -> str:
        return condition.explain()


class _Since(_When):
    def __init__(self, condition: Predicate) -> None:
        super().__init__(condition)
        self._memory = self.state["since"] = Memory()
        self._looked_at: object = None  # the identity of the last event, which may come by two ways

    def opens(self, event: Any) -> bool:
        if not isinstance(self._condition, Condition) or isinstance(event, self._condition.trigger):
            self.look(event)
        return bool(self._memory)

    def look(self, event: Any) -> None:
        identity = getattr(event, "identity", None)
        if self._memory or (identity is not None and identity is self._looked_at):
            return
        self._looked_at = identity
        if self._condition(event):
            self._memory["why"] = self._condition.explain() if isinstance(self._condition, Condition) else ""

    def _explain(self, condition: Condition) -> str:
        return f"since {self._memory['why']}" if self._memory["why"] else ""


class _Window(Gate):
    """Open on one side of an epoch or a step."""

    def __init__(self, name: str, limits: dict[str, int]) -> None:
        super().__init__()
        self._name = name
        self._limits = limits
        self.reads_steps = "step" in limits
        self.waits_for_steps = self.reads_steps and name == "after"

    def opens(self, event: Any) -> bool:
        if not isinstance(event, TrainingEvent):
            source = show_call(self._name, **self._limits)
            raise TypeError(f"{source} reads an event's counters, so it cannot be called with {event!r}.")
        beyond = [getattr(event, unit) > limit for unit, limit in self._limits.items()]
        return all(beyond) if self._name == "after" else not any(beyond)

    def may_open(self, event: TrainingEvent) -> bool:
        return self.opens(event)

    def in_place_of_epochs(self, needs: Sequence[Any]) -> str | None:
        return f"Write {self._name}(step=...)." if "epoch" in self._limits else None


class _Once(Gate):
    def __init__(self, inner_gates: tuple[Gate, ...]) -> None:
        super().__init__()
        self._inner_gates = inner_gates
        self._memory = self.state["once"] = Memory()

    def guard(self, call: Call) -> Call:
        guarded = super().guard(call)
        innermost = self._inner_gates[0] if self._inner_gates else self  # what passes it reaches the function

        def until_done(event: Any) -> Any:
            opening = opening_of(event)
            if self._memory:
                return guarded(event) if opening and opening == self._memory.get("opening") else None
            passes = innermost.passes
            result = guarded(event)
            if innermost.passes != passes:
                self._memory["done"] = True
                if opening:
                    self._memory["opening"] = opening
            return result

        return until_done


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
