"""The ways to build hooks and transformers of your own."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, cast

from hooklib.core.directives import save
from hooklib.core.hooks.hook import Chain, DirectiveHook, HookLike, StaticHook, TrainerHook, Transformer, as_hooks
from hooklib.core.hooks.pickling import Deferred, named_as, public
from hooklib.core.hooks.pipe import as_pipe
from hooklib.core.text.reprs import show

P = ParamSpec("P")

saving_hook: TrainerHook = DirectiveHook(save(), "saving_hook")


def chain(*hooks: HookLike) -> TrainerHook:
    """One hook made of several `hooks`. It nests, and a pipe applies to each member.

    >>> chain(print, hl.stop("enough")) | hl.after(epoch=3)
    chain(print, stop('enough')) | after(epoch=3)
    """
    return Chain(as_hooks(hooks))


def transformer(function: Callable[[Any], Any]) -> Transformer:
    """Let your own `function` from callable to callable stand on either side of a `|`, and decorate.

    >>> @transformer
    ... def twice(hook):
    ...     return lambda event: [hook(event), hook(event)]
    >>> print | twice | hl.call_every(5)
    print | twice | call_every(5)
    """
    return as_pipe(Transformer, function)


def static_hook_class(cls: Callable[P, Callable[[], Any]]) -> Callable[P, StaticHook]:
    """Make `cls`, a class with `__call__(self)`, build static hooks. Its arguments become their `parameters`.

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
    return cast(Callable[P, StaticHook], _static_class(cls))


@functools.cache
def _static_class(cls: type) -> type[StaticHook]:
    class Built(StaticHook):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(cls(*args, **kwargs), cls.__name__, kwargs | ({"args": args} if args else {}))

        def __reduce_ex__(self, protocol: Any) -> Any:
            if named_as(Built) is Built:
                give_up_name()
            if named_as(type(self)) is type(self) or type(self) is not Built:
                return super().__reduce_ex__(protocol)
            unnamed = Deferred(operator.call, public("static_hook_class"), cls)
            return operator.call, (Deferred(getattr, unnamed, "__new__"), unnamed), self.__getstate__()

    def give_up_name() -> None:
        cls.__qualname__ = f"{Built.__qualname__}.__wrapped__"  # where pickle finds the class that is decorated

    functools.update_wrapper(Built, cls, updated=())
    if named_as(cls) is not cls:
        give_up_name()
    return Built
