"""The checkpoints that are kept for their values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from attrs import define, field

from hooklib.backend.stores import Url
from hooklib.core.directive_fields import BestSave

Location = Path | str  # text for a URL


@define
class _Ranking:
    kept: list[tuple[float, str, bool]] = field(factory=list)  # the value, the file's name, whether of the average
    dropped: list[str] = field(factory=list)  # to be deleted once the newest is safe


class BestSaves:
    """`shown` has for each tag the values and paths, the best first. It stays the same dict, for hooks to hold."""

    def __init__(self, shown: dict[str, list[tuple[float, Any]]], path_of: Callable[[str], Location | None]) -> None:
        self._shown = shown
        self._path_of = path_of
        self._rankings: dict[str, _Ranking] = {}
        self._needed: set[str] = set()  # by the last checkpoint that the run can resume from

    def add(self, save: BestSave, path: Location | None, averaged: bool) -> None:
        name = Path(str(path or "")).name
        ranking = self._rankings.setdefault(save.tag, _Ranking())
        others = [entry for entry in ranking.kept if not name or entry[1] != name]
        ranked = sorted([*others, (save.value, name, averaged)], key=lambda entry: entry[0], reverse=save.mode == "max")
        ranking.kept = ranked[: save.k]
        ranking.dropped += [entry[1] for entry in ranked[save.k :]]
        self._show()

    def names(self) -> set[str]:
        return {entry[1] for ranking in self._rankings.values() for entry in ranking.kept}

    def is_of_the_average(self, name: str) -> bool | None:
        """None if no best value has a checkpoint of this name."""
        return next(
            (entry[2] for ranking in self._rankings.values() for entry in ranking.kept if entry[1] == name), None
        )

    def rely_on_these(self) -> None:
        """A checkpoint to resume from has the ranking as it is now. Its files stay until there is a later one."""
        self._needed = self.names()

    def pop_dropped(self) -> list[Location]:
        names = {name for ranking in self._rankings.values() for name in ranking.dropped} - self.names() - self._needed
        for ranking in self._rankings.values():
            ranking.dropped = [name for name in ranking.dropped if name in self._needed]
        return list(filter(None, map(self._path_of, sorted(names))))

    def forget_missing(self) -> None:
        """After a resume from an earlier checkpoint, or in another folder."""
        for ranking in self._rankings.values():
            paths = [self._path_of(entry[1]) for entry in ranking.kept]
            is_there = [not isinstance(path, Path | Url) or path.exists() for path in paths]
            ranking.kept = [entry for entry, there in zip(ranking.kept, is_there, strict=True) if there]
        self._show()

    def state_dict(self) -> dict[str, Any]:
        rankings = self._rankings.items()
        return {
            tag: {"kept": list(map(list, ranking.kept)), "dropped": list(ranking.dropped)} for tag, ranking in rankings
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rankings = {
            tag: _Ranking(list(map(tuple, saved["kept"])), list(saved["dropped"])) for tag, saved in state.items()
        }
        self._show()

    def standing(self) -> tuple[dict[str, Any], set[str]]:
        """All that another rank needs to `adopt`."""
        return self.state_dict(), self._needed

    def adopt(self, standing: tuple[dict[str, Any], set[str]]) -> None:
        state, self._needed = standing
        self.load_state_dict(state)

    def _show(self) -> None:
        self._shown.clear()
        for tag, ranking in self._rankings.items():
            self._shown[tag] = [(value, self._path_of(name)) for value, name, _ in ranking.kept]
