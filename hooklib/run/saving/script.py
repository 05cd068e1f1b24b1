"""How the script built things at the start, so that a resume can tell what the user has changed since."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from hooklib.backend.wrappers import is_module, named_parameters

_EARLIER: WeakKeyDictionary[Any, tuple[set[str], set[str]]] = WeakKeyDictionary()  # as built, and as a run left it


class BuiltFrozen:
    """The parameters that the script had frozen when the phase began."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._names: set[str] | None = None

    def take(self, anew: bool = False) -> None:
        """A model that is still as an earlier run left it was built as it was for that run."""
        if self._names is None or anew:
            now = self._now()
            built, left = _EARLIER.get(self._model, (now, now)) if is_module(self._model) else (now, now)
            self._names = set(built) if now == left and not anew else now

    def leave(self) -> None:
        if self._names is not None and is_module(self._model):
            _EARLIER[self._model] = self._names, self._now()

    def state_dict(self) -> list[str]:
        return sorted(self._names or ())

    def apply_changes(self, saved: Iterable[str] | None) -> str | None:
        """After a load, freeze and unfreeze what this script does otherwise. Returns that in words."""
        if saved is None or self._names is None or not is_module(self._model):
            return None
        changed: dict[bool, list[str]] = {True: [], False: []}
        differing = self._names.symmetric_difference(saved)
        for name, parameter in named_parameters(self._model).items():
            is_frozen = name in self._names
            if name in differing and parameter.requires_grad == is_frozen:
                parameter.requires_grad_(not is_frozen)
                changed[is_frozen].append(name)
        verbs = {True: "freezes", False: "trains"}
        return ", and ".join(f"now {verbs[key]} {_some(names)}" for key, names in changed.items() if names) or None

    def _now(self) -> set[str]:
        named = named_parameters(self._model) if is_module(self._model) else {}
        return {name for name, parameter in named.items() if not parameter.requires_grad}


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
