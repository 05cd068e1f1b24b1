"""Hooks that change what a step computes, or the context that it runs in."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, get_args, overload

from attrs import evolve

from hooklib.core import checks
from hooklib.core.dispatch.handler import Handler
from hooklib.core.events import BatchPrepared, LossComputed, Scope
from hooklib.core.hooks import signatures
from hooklib.core.hooks.hook import Hook, TrainerHook, Transformer
from hooklib.core.hooks.pipe import Stage
from hooklib.core.text.reprs import given, name_of, show_call

__tracebackhide__ = True


def map_batch(f: Callable[[Any, Any], tuple[Any, Any]]) -> TrainerHook:
    """The hook that changes each training batch.

    Args:
        f: A function `f(inputs, targets)` that returns the new `(inputs, targets)`.

    >>> map_batch(lambda x, y: (x.flip(-1), y)) | hl.call_every(2)
    map_batch(<lambda>) | call_every(2)
    """
    return MapBatch(f)


def map_loss(f: Callable[[Any, LossComputed], Any]) -> TrainerHook:
    """The hook that changes the loss of each pass.

    Args:
        f: A function `f(loss, event)` that returns the new loss. The event is `LossComputed`.

    >>> map_loss(lambda loss, event: loss + 1e-4 * event.outputs.square().mean())
    map_loss(<lambda>)
    """
    return MapLoss(f)


def wrap_step(f: Callable[[BatchPrepared, Callable[..., Any]], Any]) -> TrainerHook:
    """The hook that takes over the forward and backward pass of each batch. Of several, the first is outermost.

    Args:
        f: A function `f(event, forward_backward)`. The event is `BatchPrepared`, which gates also get.
            `forward_backward()` runs one pass, adds its gradients and returns its loss. With `sync=False`
            the gradients are not exchanged between ranks.

    >>> @wrap_step
    ... def debug(event, forward_backward):
    ...     with torch.autograd.detect_anomaly():
    ...         forward_backward()
    """
    return WrapStep(f)


@overload
def around(scope: Scope, context_manager_factory: Callable[..., AbstractContextManager[Any]]) -> TrainerHook: ...
@overload
def around(scope: Scope, *, optional: bool = False) -> Transformer: ...
def around(
    scope: Scope, context_manager_factory: Callable[..., Any] | None = None, *, optional: bool = False
) -> TrainerHook | Transformer:
    """The hook that puts a new context around a part of the run.

    Args:
        scope: That part: the "run", or each "epoch", "batch" or "validation".
        context_manager_factory: A function of no argument, or of the event, that makes the context.
            Without it, `around` decorates such a function or method, as `on` does.
        optional: For the decorator: whether a loop without this scope leaves the hook out, or refuses it.

    >>> around("validation", torch.inference_mode)
    around('validation', inference_mode)
    """
    checks.choice("around's scope", scope, get_args(Scope))
    if context_manager_factory is not None:
        return Around(scope, context_manager_factory)

    def apply(handler: Handler) -> list[Handler]:
        return [handler.rerouted(trigger=(), role=scope, optional=optional, decides=())]

    return Transformer(Stage("around", (scope,), given(optional=optional or None), apply))


class _OfTwoArguments(Hook):
    """A hook around a function of another form than `f(event)`."""

    decides = ()
    _name: str
    _form: str

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)

    def _check(self, wrapped: Any) -> None:
        signatures.expect(wrapped, 2, self._name, self._form)

    def __repr__(self) -> str:
        return show_call(self._name, self.wrapped)


class MapBatch(_OfTwoArguments):
    trigger = (BatchPrepared,)
    _name = "map_batch"
    _form = "f(inputs, targets) -> (inputs, targets)"

    def __call__(self, event: Any = None, /) -> Any:
        pair = self.wrapped(event.inputs, event.targets)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"{self!r} must return (inputs, targets), not a {type(pair).__name__}.")
        return evolve(event, inputs=pair[0], targets=pair[1])


class MapLoss(_OfTwoArguments):
    trigger = (LossComputed,)
    _name = "map_loss"
    _form = "f(loss, event) -> loss"

    def __call__(self, event: Any = None, /) -> Any:
        loss = self.wrapped(event.loss, event)
        if not hasattr(loss, "backward"):
            raise TypeError(f"{self!r} must return the new loss as a tensor, not {loss!r}.")
        return evolve(event, loss=loss)


class WrapStep(_OfTwoArguments):
    """Calling it gives the wrapper, so that a shut gate gives none."""

    _hook_role = "wrap_step"
    _name = "wrap_step"
    _form = "f(event, forward_backward)"

    def __call__(self, event: Any = None, /) -> Any:
        return self.wrapped


class Around(Hook):
    """Calling it gives the context."""

    decides = ()

    def __init__(self, scope: Scope, factory: Callable[..., Any]) -> None:
        super().__init__(factory, f"around_{name_of(factory)}")
        self._hook_role = scope
        self._passes_event = not signatures.accepts(factory, 0)

    def _check(self, wrapped: Any) -> None:
        if not callable(wrapped) or (hasattr(wrapped, "__enter__") and not isinstance(wrapped, type)):
            raise TypeError("around needs a function that makes a context manager: pass lambda: my_context().")
        if not signatures.accepts(wrapped, 0):
            signatures.expect(wrapped, 1, "around", "of no argument, or of the event,")

    def __call__(self, event: Any = None, /) -> Any:
        context = self.wrapped(event) if self._passes_event else self.wrapped()
        if not hasattr(context, "__enter__"):
            raise TypeError(f"{self!r} must make a context manager, not {context!r}.")
        return context

    def __repr__(self) -> str:
        return show_call("around", self._hook_role, self.wrapped)
