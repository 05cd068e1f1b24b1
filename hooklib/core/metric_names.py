"""The one reading of a metric's name, for memory, files and hosts.

A name is words, in any case and between any separators. One of them, in any place, may say which data it is of.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from typing import Literal, NamedTuple

Split = Literal["train", "val", "test"]
VALIDATION_PREFIXES = ("val_", "val/", "valid_", "eval_")  # of several names with one meaning, these come first

_SPLITS: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "eval", "evaluation", "dev"], "val"),
    "test": "test",
}
_SEPARATOR = r"[\s_\-/\\.:;,|()\[\]]"
_CAMEL_CASE = r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
_GLUED = re.compile(rf"^({'|'.join(_SPLITS)})(?=loss|acc)", re.IGNORECASE)


class Reading(NamedTuple):
    split: Split | None
    words: tuple[str, ...]  # the others

    @property
    def meaning(self) -> tuple[Split | None, str]:
        return self.split, "".join(self.words)


@functools.lru_cache(maxsize=2**17)
def words_of(name: str) -> tuple[str, ...]:
    return tuple(word.casefold() for word in re.split(f"{_SEPARATOR}+|{_CAMEL_CASE}", _GLUED.sub(r"\1_", name)) if word)


@functools.lru_cache(maxsize=2**17)
def read(name: str) -> Reading:
    """The first word for a split counts, so `val_test_loss` is the validation loss of a set that is called test."""
    words = words_of(name)
    for index, word in enumerate(words):
        is_deviation = word == "dev" and words[index - 1 : index] in [("std",), ("standard",), ("abs",)]
        if word in _SPLITS and not is_deviation:
            split = _SPLITS[word]
            others = [other for other in words[index + 1 :] if _SPLITS.get(other) != split or other == "dev"]
            return Reading(split, (*words[:index], *others))
    return Reading(None, words)


def is_validation(name: str) -> bool:
    return read(name).split == "val"


def names_another_split(name: str) -> bool:
    """Whether it is like `val_train_loss`, which a named validation set of training data gives."""
    return any(_SPLITS.get(word) in ("train", "test") for word in read(name).words)


def is_bookkeeping(name: str) -> bool:
    """Whether the run itself fills this column of a row."""
    return name in ("epoch", "step", "lr") or name.startswith("lr/")


def is_among(measured: str, names: Collection[str]) -> bool:
    """Whether a measure of this name has a column among `names`: its own, or one for a key of its mapping."""
    return any(name == measured or name.startswith(f"{measured}/") for name in names)


def squeeze(name: str) -> str:
    """`name` without case and separators."""
    return "".join(words_of(name))


def look_up(wanted: str, names: Collection[str]) -> str | None:
    """The name among `names` that means the same as `wanted`. An exact one always wins."""
    if wanted in names:
        return wanted
    found = next((name for name in names if squeeze(name) == squeeze(wanted)), None)
    found = found or in_split(read(wanted).split, wanted, names)
    if found is None and is_validation(wanted) and names_another_split(wanted):
        return look_up("_".join(read(wanted).words), names)  # 0.1.0 stored Transformers' test_loss as val_test_loss
    return found


def in_split(split: Split | None, wanted: str, names: Collection[str]) -> str | None:
    """The name among `names` for the same quantity as `wanted`, on this split."""
    meaning = (split, read(wanted).meaning[1])
    return min((name for name in names if read(name).meaning == meaning), key=_usualness, default=None)


def set_of(name: str) -> str:
    """For the loss of a named validation set, such as `val_far_loss`, the set's name as it is spelled there."""
    edge = rf"(?:^|{_SEPARATOR})"
    for word in ("|".join(word for word, split in _SPLITS.items() if split == "val"), "loss"):
        name = re.sub(rf"{edge}(?:{word})(?=$|{_SEPARATOR})", "", name, count=1, flags=re.IGNORECASE)
    return re.sub(rf"^{_SEPARATOR}+", "", name)


def _usualness(name: str) -> int:
    prefixes = enumerate(VALIDATION_PREFIXES)
    return next((index for index, prefix in prefixes if name.startswith(prefix)), len(VALIDATION_PREFIXES))
