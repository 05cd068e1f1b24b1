"""Keeping the checkpoints that hooks have tagged from a host that deletes its older folders.

Such a folder moves into `kept/`. A link takes its place, which the host reads through but cannot delete,
and a second link, `TAG-stepN`, says why it is kept. All that is known is on disk, so it holds across a resume.
"""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from hooklib.core.errors import warn

_KEPT = "kept"
_ONLY_OURS = ".only-for-its-value"  # a file in a folder that the host would not have written by itself
_TAG_LINK = re.compile(r"(?P<tag>.+)-step(?P<step>\d+)")


def keep(folder: Path, step: int, tags: Iterable[str], keep_last: int | None) -> None:
    """Keep this folder under these tags, and hand back those that are now the oldest of too many."""
    root = folder.parent
    target = Path(_KEPT, folder.name)
    try:
        if not folder.is_dir():
            raise FileNotFoundError("it is not there")
        for tag in tags:
            link = root / f"{tag}-step{step}"
            if not link.is_symlink():
                link.symlink_to(target, target_is_directory=True)
            for old in _links(root, tag)[:-keep_last] if keep_last else ():
                old.unlink()
    except OSError as error:
        warn(f"{folder} cannot be kept from save_total_limit, which will delete it ({error}). Unset that limit.")
        return
    if not folder.is_symlink():
        (root / _KEPT).mkdir(exist_ok=True)
        folder.rename(root / target)
        folder.symlink_to(target, target_is_directory=True)
    _hand_back_untagged(root)


def mark_as_only_ours(folder: Path) -> None:
    (folder / _ONLY_OURS).touch()


def release(link: Path) -> None:
    """Take this tag off its folder, which goes back to the host, or is deleted if the host never wanted it."""
    if link.is_symlink():
        link.unlink()
        _hand_back_untagged(link.parent)


def _links(root: Path, tag: str | None = None) -> list[Path]:
    """The oldest first."""
    matches = filter(None, (_TAG_LINK.fullmatch(path.name) for path in root.iterdir() if path.is_symlink()))
    in_order = sorted(matches, key=lambda match: int(match["step"]))
    return [root / match[0] for match in in_order if tag in (None, match["tag"])]


def _hand_back_untagged(root: Path) -> None:
    tagged = {link.readlink().name for link in _links(root)}
    for kept in list((root / _KEPT).iterdir()):
        stand_in = root / kept.name
        if kept.name not in tagged and stand_in.is_symlink():
            stand_in.unlink()
            kept.rename(stand_in)
            if (stand_in / _ONLY_OURS).exists():
                shutil.rmtree(stand_in)
