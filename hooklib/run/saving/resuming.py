"""Opening a run's folder, and resuming from a checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hooklib.backend.checkpoints import files
from hooklib.backend.checkpoints.folder import Folder, locate
from hooklib.backend.checkpoints.health import Health
from hooklib.backend.ranks import Ranks
from hooklib.run.saving.checkpoints import Resume, Saver
from hooklib.run.saving.saver import FolderSaver, read
from hooklib.run.saving.snapshot import Snapshot


def open_and_read(saver: Saver, resume: Resume, run_id: str, model: Any, ranks: Ranks) -> tuple[Path, Snapshot] | None:
    """Lock the run's folder, and read the checkpoint that `resume` asks for, if there is one."""
    folder = saver.folder if isinstance(saver, FolderSaver) else None
    path = ranks.on_first(lambda: _open(folder, resume, run_id))
    return None if path is None else (path, read(path, model, ranks))


def is_the_newest(saver: Saver, path: Path) -> bool:
    return isinstance(saver, FolderSaver) and path in saver.folder.listing()[:1]


def is_finite(checkpoint: Snapshot, model: Any, ranks: Ranks) -> bool:
    if checkpoint.get("finite", True):
        return True
    health = Health(model)  # version 1 was misled by masks
    return not ranks.maximum(not health.is_finite(checkpoint, health.trained()))[0]


def _open(folder: Folder | None, resume: Resume, run_id: str) -> Path | None:
    """The checkpoint to resume from, if any. A folder that is another run's is refused."""
    if folder:
        folder.open()
    if resume is True:
        assert folder
        return folder.newest_good()
    path = locate(resume) if resume else None
    if folder:
        folder.check_owner(files.peek(path)["run_id"] if path else run_id)
    return path
