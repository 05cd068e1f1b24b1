"""Hooks that change what a step computes, or the context that it runs in."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, overload

from attrs import evolve

from hooklib.core import arity, checks
from hooklib.core.composition import Transformer, stage
from hooklib.core.events import BatchPrepared, LossComputed
from hooklib.core.hooks import Hook, TrainerHook
from hooklib.core.questions import SCOPES, StepWrapping
from hooklib.core.source import given, name_of, show_call
from hooklib.core.transformers import Routed

Scope = Literal["run", "epoch", "batch", "validation"]
__tracebackhide__ = True


class _Adapted(Hook):
    """A hook around a function of another form."""

    decides = ()
    _name: str
    _form: str

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._source = show_call(self._name, function)

    def _check(self, wrapped: Any) -> None:
        arity.expect(wrapped, 2, self._name, self._form)


class _MapBatch(_Adapted):
    trigger = (BatchPrepared,)
    _name, _form = "map_batch", "f(inputs, targets) -> (inputs, targets)"

    def __call__(self, event: Any = None, /) -> Any:
        pair = self.wrapped(event.inputs, event.targets)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{self!r} must return (inputs, targets), not a {type(pair).__name__}.")
        return evolve(event, inputs=pair[0], targets=pair[1])


class _MapLoss(_Adapted):
    trigger = (LossComputed,)
    _name, _form = "map_loss", "f(loss, event) -> loss"

    def __call__(self, event: Any = None, /) -> Any:
        loss = self.wrapped(event.loss, event)
        if not hasattr(loss, "backward"):
            raise TypeError(f"{self!r} must return the new loss as a tensor, not {loss!r}.")
        return evolve(event, loss=loss)


class _WrapStep(_Adapted):
    trigger = (StepWrapping,)
    _name, _form = "wrap_step", "f(event, forward_backward)"

    def __call__(self, event: Any = None, /) -> Any:
        return self.wrapped


class _Around(Hook):
    decides = ()

    def __init__(self, scope: Scope, factory: Callable[..., Any]) -> None:
        self.trigger = (SCOPES[scope],)
        super().__init__(factory, f"around_{name_of(factory)}")
        self._source, self._passes_event = show_call("around", scope, factory), not arity.accepts(factory, 0)

    def _check(self, wrapped: Any) -> None:
        if not callable(wrapped) or (hasattr(wrapped, "__enter__") and not isinstance(wrapped, type)):
            raise TypeError("around needs a function that makes a context manager: pass lambda: my_context().")
        if not arity.accepts(wrapped, 0):
            arity.expect(wrapped, 1, "around", "of no argument, or of the event,")

    def __call__(self, event: Any = None, /) -> Any:
        context = self.wrapped(event) if self._passes_event else self.wrapped()
        if not hasattr(context, "__enter__"):
            raise TypeError(f"{self!r} must make a context manager, not {context!r}.")
        return context


def map_batch(f: Callable[[Any, Any], tuple[Any, Any]]) -> TrainerHook:
    """The hook that replaces each training batch by `f(inputs, targets)`.

    >>> map_batch(lambda x, y: (x.flip(-1), y)) | hl.call_every(2)
    map_batch(<lambda>) | call_every(2)
    """
    return _MapBatch(f)


def map_loss(f: Callable[[Any, LossComputed], Any]) -> TrainerHook:
    """The hook that replaces the loss of each pass by `f(loss, event)`.

    >>> map_loss(lambda loss, event: loss + 1e-4 * event.outputs.square().mean())
    map_loss(<lambda>)
    """
    return _MapLoss(f)


def wrap_step(f: Callable[[BatchPrepared, Callable[..., Any]], Any]) -> TrainerHook:
    """The hook through which `f(event, forward_backward)` takes over each batch. The first is outermost.

    `forward_backward()` runs one pass, adds its gradients and returns its loss. With `sync=False` the
    gradients are not exchanged between ranks.

    >>> @wrap_step
    ... def debug(event, forward_backward):
    ...     with torch.autograd.detect_anomaly():
    ...         forward_backward()
    """
    return _WrapStep(f)


@overload
def around(scope: Scope, context_manager_factory: Callable[..., AbstractContextManager[Any]]) -> TrainerHook: ...
@overload
def around(scope: Scope, *, optional: bool = False) -> Transformer: ...
def around(
    scope: Scope, context_manager_factory: Callable[..., Any] | None = None, *, optional: bool = False
) -> TrainerHook | Transformer:
    """The hook that runs each `scope` inside a new context. Without a factory, it decorates one, like `on`.

    >>> around("validation", torch.inference_mode)
    around('validation', inference_mode)
    """
    checks.choice("around's scope", scope, SCOPES)
    if context_manager_factory is not None:
        return _Around(scope, context_manager_factory)
    source = show_call("around", scope, **given(optional=optional or None))
    return stage(source, Routed, trigger=(SCOPES[scope],), optional=optional, decides=())
