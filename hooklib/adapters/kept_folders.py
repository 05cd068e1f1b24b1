"""Keeping the checkpoints that hooks have tagged from a host that deletes its older folders.

Such a folder gets a copy, `_kept/TAG-stepN`, of hard links where the file system has them. Where it has symbolic
links, `TAG-stepN` leads there. All that is known is on disk, so it holds across a resume.
"""

from __future__ import annotations

import functools
import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from hooklib.backend.checkpoints.hosts import KEPT, OWN_STATE, place_of

__all__ = ["OWN_STATE", "KeptFolders", "unshare"]

_ONLY_OURS = ".only-for-its-value"  # a file in a folder that the host would not have written by itself


class KeptFolders:
    def __init__(self, root: Path) -> None:
        self.root = root

    def path_of(self, name: str) -> Path:
        return self.root / name if self._has_links or (self.root / name).exists() else self.root / KEPT / name

    def draft(self, name: str) -> Path:
        """Where to put the folder together, which `finish` then gives its name."""
        return self.root / KEPT / f".{name}.tmp"

    def copy(self, folder: Path, name: str) -> None:
        shutil.rmtree(self.draft(name), ignore_errors=True)
        shutil.copytree(folder, self.draft(name), copy_function=_link_or_copy)

    def finish(self, name: str) -> None:
        self._delete(name)
        self.draft(name).rename(self.root / KEPT / name)
        if self._has_links:
            (self.root / name).symlink_to(Path(KEPT, name), target_is_directory=True)

    def keep_the_last(self, tag: str, count: int | None) -> None:
        matches = [re.fullmatch(rf"{re.escape(tag)}-step(\d+)", name) for name in os.listdir(self.root / KEPT)]
        for match in sorted(filter(None, matches), key=lambda match: int(match[1]))[: -count if count else 0]:
            self._delete(match[0])

    def mark_as_only_ours(self, folder: Path, is_only_ours: bool) -> None:
        (folder / _ONLY_OURS).unlink(missing_ok=True)
        if is_only_ours:
            (folder / _ONLY_OURS).touch()

    def release(self, name: str, hosts_best: str | None) -> None:
        """Delete it, and the host's folder too if the host never wanted that."""
        self._delete(name)
        folder = self.root / f"checkpoint-{name.rpartition('-step')[2]}"
        is_the_hosts_best = hosts_best is not None and Path(hosts_best).name == folder.name
        if (folder / _ONLY_OURS).exists() and not folder.is_symlink() and not is_the_hosts_best:
            shutil.rmtree(folder)

    def _delete(self, name: str) -> None:
        if (self.root / name).is_symlink():
            (self.root / name).unlink()
        if place_of(self.root, name).parent.name == KEPT:
            shutil.rmtree(self.root / KEPT / name)

    @functools.cached_property
    def _has_links(self) -> bool:
        trial = self.root / f"_trial-{uuid.uuid4().hex}"
        self.root.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            os.symlink(KEPT, trial, target_is_directory=True)
            trial.unlink()
            return True
        return False


def unshare(folder: Path, pattern: str = "*") -> None:
    """Before these files are written again, delete those that have a second name, which must not change."""
    for file in folder.rglob(pattern):
        if file.is_file() and file.stat().st_nlink > 1:
            file.unlink()


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
