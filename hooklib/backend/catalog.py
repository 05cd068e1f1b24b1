"""The model's parameters by name, each with its optimizer group."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from attrs import frozen

from hooklib.backend.wrappers import is_module, named_parameters
from hooklib.core.errors import suggest


@frozen(eq=False)
class CatalogEntry:
    """A parameter, and the id of its group, which is None if no optimizer has it."""

    name: str
    parameter: Any
    group_id: str | None


class ParameterCatalog(Mapping[str, CatalogEntry]):
    """Built when it is first read, and again when a group has been added."""

    def __init__(self, model: Any, groups: Callable[[], list[tuple[str, dict[str, Any]]]]) -> None:
        self._model = model
        self._groups = groups
        self._built_for: list[tuple[str, int]] | None = None
        self._entries: dict[str, CatalogEntry] = {}

    def _current(self) -> dict[str, CatalogEntry]:
        groups = self._groups()
        shape = [(key, len(group["params"])) for key, group in groups]
        if shape != self._built_for and is_module(self._model):
            owner = {parameter: key for key, group in groups for parameter in group["params"]}
            named = named_parameters(self._model).items()
            self._entries = {name: CatalogEntry(name, p, owner.get(p)) for name, p in named}
            self._built_for = shape
        return self._entries

    def __getitem__(self, name: str) -> CatalogEntry:
        entries = self._current()
        if name not in entries:
            raise KeyError(f"The model has no parameter {name!r}. {suggest(name, entries)}")
        return entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())
