"""What hooklib raises and warns with."""

from __future__ import annotations

import difflib
import importlib
import os
import sys
import warnings
from collections.abc import Iterable
from types import ModuleType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class HooklibWarning(UserWarning):
    """The category of all of hooklib's warnings."""


class RefusedError(ValueError):
    """The run would go on to a wrong result. If it has a folder, it saves before this reaches the user."""


class MetricNotFoundError(RefusedError, KeyError):
    """A metric was asked for that is not reported."""

    __str__ = ValueError.__str__


class DirectiveConflictError(ValueError):
    """Two directives give one field two values."""


class CheckpointError(OSError, ValueError):
    """A checkpoint could not be written or read, or does not fit this run."""


class NoBatchesError(ValueError):
    """The data is empty."""


def warn(message: str) -> None:
    """Warn, pointing at the nearest line outside hooklib."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level += 1
    warnings.warn(message, HooklibWarning, stacklevel=level)


def suggest(name: object, known: Iterable[str], label: str = "Known") -> str:
    """The end of a message about an unknown name: the nearest one, then the choices."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name)[:200], names, n=1, cutoff=0.5)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    more = f" and {len(names) - 40} more" if len(names) > 40 else ""
    return f"{guess}{label}: {', '.join(names[:40]) or 'none'}{more}."


def require(module: str, package: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which package brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {package}. Install it with: pip install {package}") from error
