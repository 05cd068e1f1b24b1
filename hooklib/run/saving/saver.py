"""The saver of a run that has a `checkpoint_dir`, and reading its checkpoints back, on any number of ranks."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from hooklib.backend import stores, trees
from hooklib.backend.checkpoints import files, shards
from hooklib.backend.checkpoints.files import HostBuffers
from hooklib.backend.checkpoints.folder import Folder, Header
from hooklib.backend.checkpoints.health import Health
from hooklib.backend.checkpoints.names import Name
from hooklib.backend.checkpoints.storable import storable
from hooklib.backend.ranks import Ranks
from hooklib.backend.stores import Url
from hooklib.backend.weights import keys_by_name, trained_bytes
from hooklib.backend.wrappers import is_module, named_buffers
from hooklib.core import checks
from hooklib.core.errors import CheckpointError, warn
from hooklib.run.phases import Phases
from hooklib.run.saving.best import Location
from hooklib.run.saving.checkpoints import Resume, Saver
from hooklib.run.saving.lineage import Lineage
from hooklib.run.saving.resuming import Choice, choose
from hooklib.run.saving.snapshot import Snapshot

_BUFFERS = ""  # their key among the hooks' digests
_BY_RANK = ("random", "loop", "measured", "state", "state_identities", "own_loop", "gradients", "live_others")


class FolderSaver(Saver):
    has_folder = True

    def __init__(
        self, path: str | os.PathLike[str], keep_last: int | None, model: Any, ranks: Ranks, in_background: bool
    ) -> None:
        self.folder = Folder(path, in_background)
        self._keep_last = None if keep_last is None else checks.whole_number("keep_last", keep_last, at_least=1)
        self._model = model
        self._ranks = ranks
        self._health = Health(model)
        self.lineage = Lineage(self.folder)
        self._buffers = HostBuffers() if in_background else None
        self._writers = ranks.apart() if in_background else ranks
        self._with_the_others = ranks, self._writers
        self._write: BackgroundWrite | None = None

    def check_place(self) -> None:
        if isinstance(self.folder.path, Url) and self._is_sharded():
            raise CheckpointError(
                "A sharded model's checkpoints cannot go to a store. Give checkpoint_dir a file system that all "
                "ranks share."
            )

    def start_from(self, choice: Choice, checkpoint: Snapshot | None) -> bool:
        """After a resume. Returns whether that checkpoint is where the folder would be resumed from again."""
        self.lineage.start_from(choice.path, checkpoint, choice.passed_over)
        self._ranks.on_first(self.lineage.ancestors)  # so that no save has to read their headers
        newest = [path for path in self.folder.listing() if path.name not in choice.passed_over][:1]
        return [choice.path] == newest

    def bring_along(self, source: stores.Location, checkpoint: Snapshot) -> None:
        """Copy those of the best values and of the phases' ends, if the resumed one is in another folder."""
        names = [entry[1] for ranking in checkpoint.get("best_saves", {}).values() for entry in ranking["kept"]]
        names += [phase["file"] for phase in checkpoint.get("phases", ())]
        for original in [source.with_name(Path(name).name) for name in names if name]:
            if not self.path_of(original.name).exists() and original.exists():
                self.folder.copy_in(original)

    def next_path(self, tag: str | None, epoch: int, step: int) -> stores.Location:
        suffix = shards.SUFFIX if self._is_sharded() else ".pt"
        self._ranks.on_first(self.folder.reopen_if_gone)
        return self._ranks.on_first(lambda: self.folder.next_path(tag, epoch, step, suffix))

    def path_of(self, name: str) -> stores.Location:
        return self.folder.path / name

    def write(self, tag: str | None, path: Location | None, snapshot: Callable[[], Snapshot]) -> None:
        assert isinstance(path, Path | Url)
        checkpoint = self._gathered(snapshot) | {"lineage": self.lineage.state_dict()}
        self.lineage.add(path.name)
        if self._ranks.rank and path.suffix != shards.SUFFIX:
            checkpoint = {}  # rank 0 writes it all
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

    def try_a_write(self, path: Location | None, snapshot: Callable[[], Snapshot]) -> None:
        """Raise if a checkpoint could not be written now. Nothing is left behind."""
        assert isinstance(path, Path | Url)
        files.write(path, self._gathered(snapshot), self._ranks, as_a_trial=True)

    def check_room(self) -> None:
        """For at least the weights that train."""
        needed = trained_bytes(self._model) if is_module(self._model) else 0
        self._ranks.on_first(lambda: self.folder.place.check_room(needed))

    def go_on_alone(self) -> bool:
        """From now on, wait for no other rank. Returns whether this one can write a checkpoint so."""
        can_write = self._ranks.rank == 0 and not self._is_sharded()
        self._ranks = self._writers = Ranks()
        return can_write

    def prune(self, tag: str | None, path: Location | None, spared: Collection[str]) -> None:
        """A tag's last with finite weights stays, and so does the one that a resume would take."""
        assert isinstance(path, Path | Url)
        ancestors = self._ranks.on_first(self.lineage.ancestors)
        if path.name not in ancestors:  # the folder has been emptied since
            return
        newest = ancestors[path.name]
        kind = Name.of(path.name).tag, newest.is_autosave
        names = [name for name, header in ancestors.items() if (Name.of(name).tag, header.is_autosave) == kind]
        names = [name for name in names if name not in spared]
        finite = [name for name in names if ancestors[name].finite]
        resumable = [name for name, header in ancestors.items() if header.finite and header.resumable]
        self._keep_only(1 if newest.is_autosave else self._keep_last, names, protected=finite[:1] + resumable[:1])
        if resumable[:1] == [path.name]:
            for name in self._ranks.on_first(lambda: self.lineage.overtaken_by(path.name)):
                self.remove(self.path_of(name))

    def remove(self, path: Location) -> None:
        self._ranks.on_first(lambda: self.folder.remove(Path(path).name))
        self.lineage.forget(Path(path).name)

    def close(self) -> None:
        try:
            if self._write:
                self._write.close()
        finally:
            self._buffers = self._buffers and HostBuffers()  # the buffers go
            self._ranks, self._writers = self._with_the_others
            self.folder.place.close()

    def _is_sharded(self) -> bool:
        return hasattr(self._model, "state_dict") and shards.any_in(self._model.state_dict())

    def _buffers_in(self, snapshot: Snapshot) -> dict[str, Any]:
        """The model's live ones, of which each rank may have its own, as of batch norm's statistics."""
        live = snapshot.get("model", {}) | snapshot.get("live_weights", {})
        if not live:
            return {}
        keys = keys_by_name(self._model)
        own = [key for name in named_buffers(self._model) for key in keys.get(name, ()) if key in live]
        return {key: live[key] for key in own if not shards.any_in(live[key])}

    def _gathered(self, snapshot: Callable[[], Snapshot]) -> Snapshot:
        """Rank 0's snapshot, with whatever differs on the others under "ranks"."""
        ranks = self._ranks
        taken: Snapshot = {}

        def take() -> dict[str, str]:
            taken.update(storable(snapshot()))
            if ranks.size == 1:
                return {}
            own = taken["hooks"] | {_BUFFERS: self._buffers_in(taken)}
            return {key: trees.fingerprint(value) for key, value in own.items()}

        digests = ranks.on_each(take)  # so that a state which one rank cannot save is an error on all
        if ranks.size > 1:
            differing = [key for key, digest in digests[ranks.rank].items() if digest != digests[0].get(key)]
            buffers = self._buffers_in(taken) if _BUFFERS in differing else {}
            hooks = {key: own for key, own in taken["hooks"].items() if key in differing and not shards.any_in(own)}
            share = {key: taken[key] for key in _BY_RANK if key in taken and not shards.any_in(taken[key])}
            share |= {"hooks": hooks, "keys": list(taken["hooks"]), "buffers": buffers}
            taken["ranks"] = ranks.gather(trees.tree_map(lambda x: x.cpu() if hasattr(x, "cpu") else x, share))
        return taken


def _write(
    folder: Folder, path: stores.Location, checkpoint: Snapshot, health: Health, trained: set[str], ranks: Ranks
) -> None:
    finite = not ranks.maximum(not health.is_finite(checkpoint, trained))[0]
    judged = checkpoint | {"finite": finite}
    files.write(path, judged, ranks)
    ranks.on_first(lambda: folder.remember(path.name, Header.of(judged)))


@stores.downloading()
def open_and_read(
    saver: Saver, resume: Resume, run_id: str, model: Any, ranks: Ranks, phases: Phases
) -> tuple[Choice, Snapshot | None]:
    """Lock the run's folder, and read the checkpoint that `resume` asks for, if there is one.

    If that is of a later phase, it waits in `phases`, and the last of the phase in hand is read.
    """
    folder = None
    if isinstance(saver, FolderSaver):
        saver.check_place()
        folder = saver.folder
    choice = ranks.on_first(lambda: choose(folder, False if phases.awaited else resume, run_id, model))
    choice = phases.awaited or choice
    if choice.path is None:
        return choice, None
    path: stores.Location = choice.path
    ended = ranks.on_first(lambda: files.peek(path).get("phases", []))
    if resume is True and len(ended) < len(phases.ended):  # it is the one with which the last phase ended
        return Choice(None, choice.run_id), None
    is_ahead = len(ended) > len(phases.ended)
    phases.wait_for(choice if is_ahead else None, ended if is_ahead else ())
    if phases.finished:
        last = ranks.on_first(lambda: _last_of_a_phase(path, phases))
        return Choice(last, choice.run_id), _read(last, model, ranks)
    checkpoint = _read(path, model, ranks)
    if isinstance(saver, FolderSaver):
        ranks.on_first(lambda: saver.bring_along(path, checkpoint))
    return choice, checkpoint


def _last_of_a_phase(newest: stores.Location, phases: Phases) -> stores.Location:
    assert phases.finished
    last = newest.with_name(Path(phases.finished.file or "unsaved").name)
    if not last.exists():
        raise CheckpointError(
            f"{newest} is of a later phase, and the last checkpoint of phase {len(phases.ended) + 1}, {last.name}, "
            "does not lie beside it. Put it back, or take only the weights with load_weights."
        )
    files.verify(last)
    return last


def _read(path: stores.Location, model: Any, ranks: Ranks) -> Snapshot:
    """The checkpoint as this rank had it. At another world size, every rank gets rank 0's."""
    checkpoint = files.read(path, model, ranks)
    if len(checkpoint.get("ranks", ())) != ranks.size:
        return checkpoint
    share = checkpoint["ranks"][ranks.rank]
    hooks = checkpoint["hooks"] | share["hooks"]
    by_rank = {key: share[key] for key in _BY_RANK if key in share}
    by_rank["live_weights"] = checkpoint.get("live_weights", {}) | share.get("buffers", {})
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
