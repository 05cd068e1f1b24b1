"""What a user gives as `state=`: samplers, generators, counters and replay buffers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

from hooklib.backend import plain, randomness
from hooklib.backend.trees import Path
from hooklib.backend.wrappers import is_module
from hooklib.core.errors import CheckpointError, warn

Objects = dict[Path, Any]
_LONG = 1000  # items. A longer list is not looked into in each epoch.


class UserState:
    """It is restored in place, so the loop's own variables go on from where they were.

    An object inside it is filled anew if the loop had kept it, and replaced if the loop had put another in its place.
    So a tensor that only stood there at first, such as a sample of the data, is never written to.
    """

    def __init__(self, objects: Mapping[str, Any] | None = None) -> None:
        if not isinstance(objects, Mapping | None):
            raise TypeError(f"state maps names to objects, as in state={{'sampler': sampler}}, not {objects!r}.")
        self._objects = dict(objects or {})
        for name, value in self._objects.items():
            if not plain.can_be_restored_in_place(value):
                raise TypeError(
                    f"state[{name!r}] is of type {type(value).__name__}, which cannot be restored in place. "
                    "Put it in a dict, or give it state_dict and load_state_dict."
                )
        self._as_given: Objects = dict(plain.parts(self._objects))
        given = self._as_given.values()
        self.generators = list(filter(randomness.is_generator, given))
        self.stateful = list(filter(plain.has_state_dict, given))

    def objects(self) -> Objects:
        """What is in it now, for `identities` to compare with later."""
        return dict(plain.parts(self._objects, most=_LONG))

    def modules(self) -> dict[str, Any]:
        """The torch modules that are in it now, by the prefixes of their weights' names."""
        return {f"{_shown(path)}.": value for path, value in self.objects().items() if is_module(value)}

    def identities(self, earlier: Objects | None = None) -> dict[str, list[Path]]:
        """The paths at which it still has the `earlier` objects, by default those it was given; and those now gone."""
        if not self._objects:
            return {"kept": [], "gone": []}
        earlier = self._as_given if earlier is None else earlier
        now = dict(plain.parts(self._objects))
        kept = [path for path, value in earlier.items() if path and now.get(path) is value]
        return {
            "kept": [path for path in kept if plain.can_be_restored_in_place(now[path])],
            "gone": [path for path in earlier if path not in now],
        }

    def state_dict(self) -> dict[str, Any]:
        self._refuse_new_objects()
        return {name: plain.dumped(value) for name, value in self._objects.items()}

    def mismatch(self, saved: Mapping[str, Any], identities: Mapping[str, Any] | None) -> str | None:
        now = dict(plain.parts(self._objects))
        for path in map(tuple, identities["kept"] if identities else ()):
            if problem := plain.misfit(now.get(path), saved, path):
                return f"its {_shown(path)} {problem}"
        return None

    def load_state_dict(
        self, saved: Mapping[str, Any], identities: Mapping[str, Any] | None, leaving: Collection[Any] = ()
    ) -> None:
        """Without `identities`, as before format 3, only the objects that are given by name stay the same."""
        for name in saved.keys() - self._objects.keys():
            warn(f"The saved state {name!r} has nowhere to go, and is left out. Pass state={{{name!r}: ...}}.")
        kept = {(name,) for name in self._objects} | set(map(tuple, identities["kept"] if identities else ()))
        for name, value in self._objects.items():
            if name not in saved:
                warn(f"There is no saved state for {name!r}, so it starts afresh.")
            elif not any(value is left for left in leaving):
                plain.restored(value, saved[name], (name,), kept)
        if identities and identities["gone"]:
            now = dict(plain.parts(self._objects))
            for *above, key in identities["gone"]:
                if above and isinstance(parent := now.get(tuple(above)), MutableMapping):
                    parent.pop(key, None)

    def _refuse_new_objects(self) -> None:
        """A resumed script would not have them to load their state into, unless a `defaultdict` makes them."""
        now = dict(plain.parts(self._objects))
        for path, value in now.items():
            is_new = plain.is_an_object(value) and not plain.is_an_object(self._as_given.get(path))
            if is_new and not isinstance(now[path[:-1]], defaultdict):
                raise CheckpointError(
                    f"No checkpoint can be written: {_shown(path)} is a {type(value).__name__} that was added in "
                    "mid-run, so a resumed script would lack it. Put it there before the run starts."
                )


def _shown(path: Path) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)
