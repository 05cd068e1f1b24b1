"""Choosing the checkpoint to resume from."""

from __future__ import annotations

import logging
from typing import Any

from attrs import frozen

from hooklib.backend.checkpoints import files
from hooklib.backend.checkpoints.folder import Folder, Header, locate
from hooklib.backend.checkpoints.health import Health
from hooklib.backend.checkpoints.storable import DamagedError
from hooklib.backend.stores import Location
from hooklib.core.errors import CheckpointError, warn
from hooklib.run.saving.checkpoints import Resume

_SMALL_LOSS = 600.0  # seconds of training that a run may do again from its start, unasked


@frozen
class Choice:
    path: Location | None  # None to start afresh
    run_id: str
    passed_over: tuple[str, ...] = ()  # the names of later checkpoints, which the run will replace


def choose(folder: Folder | None, resume: Resume, run_id: str, model: Any) -> Choice:
    """Lock the folder and find what `resume` asks for. A folder that is another run's is refused."""
    if folder:
        folder.open()
    if resume is True:
        assert folder
        return _newest_in(folder, run_id, model)
    path = _at(resume, model) if resume else None
    run_id = files.peek(path)["run_id"] if path else run_id
    if folder:
        folder.check_owner(run_id)
    return Choice(path, run_id)


def _at(place: Any, model: Any) -> Location:
    """A file is taken as it is. Of a folder, the one that its own run would go on from."""
    folder = Folder(place)
    newest = _newest_in(folder, "", model).path if folder.path.is_dir() and folder.listing() else None
    path = newest or locate(place)
    if not _is_finite(files.peek(path), model):
        warn(f"The weights in {path} are not finite. The last finite ones are kept too: give resume their path.")
    return path


def _newest_in(folder: Folder, run_id: str, model: Any) -> Choice:
    paths = folder.listing()
    passed_over: list[str] = []
    marked: list[Location] = []
    for path in paths:
        header = folder.header(path.name)
        if header and not header.resumable:
            marked.append(path)
        elif (problem := _problem(path, header, model)) is None:
            assert header
            return Choice(path, header.run_id, tuple(passed_over))
        else:
            warn(f"{problem} It is passed over.")
        if header:
            passed_over.append(path.name)
    if marked:
        return _afresh(folder, marked[0], tuple(passed_over))
    if paths:
        raise CheckpointError(
            f"All {len(paths)} checkpoints in {folder.path} are damaged, or have weights that are not finite. "
            "Restore one from a backup, or move them away to start afresh."
        )
    return Choice(None, run_id)


def _problem(path: Location, header: Header | None, model: Any) -> str | None:
    not_finite = f"The weights in {path} are not finite."
    if header and header.version > 1 and not header.finite:
        return not_finite
    try:
        files.verify(path)
    except DamagedError as damage:
        return str(damage)
    return None if _is_finite(files.peek(path), model) else not_finite


def _is_finite(checkpoint: dict[str, Any], model: Any) -> bool:
    if checkpoint.get("finite", True) or checkpoint["version"] > 1:
        return bool(checkpoint.get("finite", True))
    health = Health(model)  # version 1 was misled by masks
    return health.is_finite(checkpoint, health.trained())


def _afresh(folder: Folder, newest: Location, passed_over: tuple[str, ...]) -> Choice:
    header = folder.header(newest.name)
    assert header
    why = f"{newest} was saved where its loop cannot go on exactly, and {folder.path} has no earlier one that can"
    if header.seconds >= _SMALL_LOSS:
        raise CheckpointError(
            f"{why}. To go on from its weights all the same, give resume that path. "
            "To resume in mid-epoch in future, go through the data with run.batches, inside `with run:`."
        )
    logging.getLogger("hooklib").warning("%s, so the run starts again. That repeats %.0f s.", why, header.seconds)
    return Choice(None, header.run_id, passed_over)
