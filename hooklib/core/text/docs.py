"""Docstrings that share arguments, so that each is explained once and `help()` still shows them all."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def also_takes(arguments: str) -> Callable[[T], T]:
    """A decorator that puts these lines first under `Args:` in a docstring."""
    section = "Args:\n" + textwrap.indent(inspect.cleandoc(arguments), "    ") + "\n"

    def decorate(documented: T) -> T:
        text = inspect.cleandoc(documented.__doc__ or "")
        if "Args:\n" in text:
            documented.__doc__ = text.replace("Args:\n", section, 1)
        else:
            description, prompt, example = text.partition(">>>")
            documented.__doc__ = f"{description.rstrip()}\n\n{section}\n{prompt}{example}"
        return documented

    return decorate
