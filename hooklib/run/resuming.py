"""Opening a run's folder, and resuming from a checkpoint."""

from __future__ import annotations

import os
from pathlib import Path

from hooklib.backend.checkpoints import files
from hooklib.backend.checkpoints.folder import Folder, locate
from hooklib.backend.health import Health
from hooklib.core.errors import warn
from hooklib.run.lifecycle import Lifecycle
from hooklib.run.saving.folder import FolderSaver, read
from hooklib.run.saving.snapshot import Snapshot

Resume = bool | str | os.PathLike[str]


def open_and_resume(run: Lifecycle, resume: Resume) -> Snapshot | None:
    """Lock the run's folder and load the checkpoint that `resume` asks for, which is returned."""
    saver = run.checkpoints.saver
    folder = saver.folder if isinstance(saver, FolderSaver) else None
    if resume is True and folder is None:
        raise ValueError("resume=True needs a checkpoint_dir to look in. Pass one, or give resume a path.")
    run.claim()
    path = run.ranks.on_first(lambda: _open(folder, resume, run.state.id))
    if path is None:
        run.state.adopt_id(run.ranks.on_first(lambda: run.state.id))
        return None
    checkpoint = read(path, run.model, run.ranks)
    health = None if checkpoint.get("finite", True) else Health(run.model)  # version 1 was misled by masks
    run.load(checkpoint, str(path))
    if folder and path in folder.listing()[:1]:
        run.checkpoints.note_saved()
    if health and run.ranks.maximum(not health.is_finite(checkpoint, health.trained()))[0]:
        warn(f"The weights in {path} are not finite. The last finite ones are kept too: give resume their path.")
    return checkpoint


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
