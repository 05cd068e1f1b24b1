"""Transformers that wrap each call of a hook, and of its `@on` methods too."""

from __future__ import annotations

import os
import sys
from typing import Any

from attrs import evolve

from hooklib.core.access import ON_ONE_RANK
from hooklib.core.dispatch.calling import whereabouts
from hooklib.core.dispatch.handler import Handler
from hooklib.core.errors import warn
from hooklib.core.hooks.hook import Transformer
from hooklib.core.hooks.pipe import Stage

__tracebackhide__ = True


def rank_zero_only() -> Transformer:
    """Run the hook on rank 0 alone. All ranks still carry out its directives.

    On several ranks, a hook that `changes_weights` is refused, since the ranks would drift apart.

    >>> (print | rank_zero_only())("hello")
    hello
    """

    def apply(handler: Handler) -> list[Handler]:
        def call(event: Any) -> Any:
            if _rank(event) != 0:
                return None
            token = ON_ONE_RANK.set(True)
            try:
                return handler.call(event)
            finally:
                ON_ONE_RANK.reset(token)

        return [evolve(handler, call=call).rerouted(rank_zero_only=True)]

    return Transformer(Stage("rank_zero_only", (), {}, apply, reaches_all=True))


def catch(*exception_types: type[BaseException]) -> Transformer:
    """Turn the hook's exceptions into a warning, and go on.

    Args:
        exception_types: The exceptions to catch. By default, any `Exception`.

    >>> print | catch(OSError)
    print | catch(OSError)
    """
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in exception_types):
        raise TypeError(f"catch takes exception classes, as in catch(OSError), not {exception_types!r}.")
    caught = exception_types or (Exception,)

    def apply(handler: Handler) -> list[Handler]:
        def call(event: Any) -> Any:
            try:
                return handler.call(event)
            except caught as error:
                warn(f"{handler.name} raised {error!r}{whereabouts(event)}. The run goes on.")
                return None

        return [evolve(handler, call=call)]

    return Transformer(Stage("catch", exception_types, {}, apply, reaches_all=True))


def _rank(event: Any) -> int:
    if identity := getattr(event, "identity", None):
        return int(identity.rank)
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return int(os.environ.get("RANK", "0"))
