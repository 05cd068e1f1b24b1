"""The saver of a run that has a `checkpoint_dir`, and reading its checkpoints back, on any number of ranks."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from hooklib.backend import trees
from hooklib.backend.checkpoints import files, shards
from hooklib.backend.checkpoints.files import HostBuffers
from hooklib.backend.checkpoints.folder import Folder
from hooklib.backend.checkpoints.health import Health
from hooklib.backend.checkpoints.storable import storable
from hooklib.backend.ranks import Ranks
from hooklib.core import checks
from hooklib.core.errors import warn
from hooklib.run.saving.best import Location
from hooklib.run.saving.checkpoints import Saver
from hooklib.run.saving.snapshot import Snapshot

_BY_RANK = ("random", "loop", "measured", "state")


class FolderSaver(Saver):
    has_folder = True

    def __init__(
        self, path: str | os.PathLike[str], keep_last: int | None, model: Any, ranks: Ranks, in_background: bool
    ) -> None:
        self.folder = Folder(path)
        self._keep_last = None if keep_last is None else checks.whole_number("keep_last", keep_last, at_least=1)
        self._model = model
        self._ranks = ranks
        self._health = Health(model)
        self._run_id = ""
        self._buffers = HostBuffers() if in_background else None
        self._writers = ranks.apart() if in_background else ranks
        self._write: BackgroundWrite | None = None

    def next_path(self, tag: str | None, epoch: int, step: int) -> Path:
        is_sharded = hasattr(self._model, "state_dict") and shards.any_in(self._model.state_dict())
        suffix = shards.SUFFIX if is_sharded else ".pt"
        self._ranks.on_first(self.folder.reopen_if_gone)
        return self._ranks.on_first(lambda: self.folder.next_path(tag, epoch, step, suffix))

    def path_of(self, name: str) -> Path:
        return self.folder.path / name

    def write(self, tag: str | None, path: Location | None, snapshot: Callable[[], Snapshot]) -> None:
        assert isinstance(path, Path)
        checkpoint = self._gathered(snapshot)
        self._run_id = checkpoint["run_id"]
        if self._ranks.rank and path.suffix != shards.SUFFIX:
            checkpoint = {"run_id": self._run_id}  # rank 0 writes it all
        if self._buffers:
            checkpoint = self._buffers.copy(checkpoint)
        write = functools.partial(
            _write, self.folder, path, checkpoint, self._health, self._health.trained(), self._writers
        )
        if self._buffers:
            self._write = BackgroundWrite(write, self._ranks)
        else:
            write()

    def is_done(self, wait: bool) -> bool:
        if self._write and self._write.is_done(wait):
            self._write = None
        return self._write is None

    def prune(self, tag: str | None, path: Location | None, spared: Collection[str]) -> None:
        """The last with finite weights stays."""
        if self._keep_last is not None and isinstance(path, Path):
            is_finite = self._ranks.on_first(lambda: self.folder.of_the_run(path, self._run_id))
            names = [name for name in is_finite if name not in spared]
            self._keep_only(self._keep_last, names, protected=[name for name in names if is_finite[name]][:1])

    def remove(self, path: Location) -> None:
        self._ranks.on_first(lambda: self.folder.remove(Path(path)))

    def close(self) -> None:
        try:
            if self._write:
                self._write.close()
        finally:
            self._buffers = self._buffers and HostBuffers()  # the buffers go
            self.folder.close()

    def _gathered(self, snapshot: Callable[[], Snapshot]) -> Snapshot:
        """Rank 0's snapshot, with whatever differs on the others under "ranks"."""
        ranks = self._ranks
        own: Snapshot = {}

        def take() -> dict[str, str]:
            own.update(storable(snapshot()))
            return {key: trees.fingerprint(value) for key, value in own["hooks"].items() if ranks.size > 1}

        digests = ranks.on_each(take)  # so that a state which one rank cannot save is an error on all
        if ranks.size > 1:
            differing = [key for key, digest in digests[ranks.rank].items() if digest != digests[0].get(key)]
            hooks = {key: own["hooks"][key] for key in differing if not shards.any_in(own["hooks"][key])}
            share = {key: own[key] for key in _BY_RANK} | {"hooks": hooks, "keys": list(own["hooks"])}
            own["ranks"] = ranks.gather(trees.tree_map(lambda x: x.cpu() if hasattr(x, "cpu") else x, share))
        return own


def _write(folder: Folder, path: Path, checkpoint: Snapshot, health: Health, trained: set[str], ranks: Ranks) -> None:
    finite = not ranks.maximum(not health.is_finite(checkpoint, trained))[0]
    files.write(path, checkpoint | {"finite": finite}, ranks)
    folder.remember(path, checkpoint["run_id"], finite)


def read(path: Path, model: Any, ranks: Ranks) -> Snapshot:
    """The checkpoint as this rank had it. At another world size, every rank gets rank 0's."""
    checkpoint = files.read(path, model, ranks)
    if len(checkpoint.get("ranks", ())) != ranks.size:
        return checkpoint
    share = checkpoint["ranks"][ranks.rank]
    hooks = checkpoint["hooks"] | share["hooks"]
    by_rank = {key: share[key] for key in _BY_RANK if key in share}
    return checkpoint | by_rank | {"hooks": {key: hooks[key] for key in share["keys"]}}


class BackgroundWrite:
    """A write on a thread of its own. If it fails it raises once, and is made again when it is next waited for."""

    def __init__(self, write: Callable[[], None], ranks: Ranks) -> None:
        self._write = write
        self._ranks = ranks
        self._error: BaseException | None = None
        self._thread: threading.Thread | None = threading.Thread(target=self._run, name="hooklib-save")
        self._thread.start()

    def is_done(self, wait: bool) -> bool:
        """All ranks ask together, and get one answer."""
        if self._thread is None:
            if wait:
                self._write()
            return wait
        if not wait and any(self._ranks.maximum(self._thread.is_alive())):
            return False
        self._thread.join()
        if self._error:
            self._thread = None
            raise self._pop_error()
        return True

    def close(self) -> None:
        """The run is ending in an error of its own."""
        if self._thread:
            self._thread.join()
        if self._error:
            self._thread = None
            warn(f"The last save failed too: {self._pop_error()}")

    def _run(self) -> None:
        try:
            self._write()
        except BaseException as error:
            self._error = error

    def _pop_error(self) -> BaseException:
        assert self._error
        error = self._error
        self._error = None
        return error
