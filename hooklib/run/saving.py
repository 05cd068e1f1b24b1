"""Saving a run into its folder, and resuming it from there, on any number of ranks."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attrs import astuple

from hooklib.backend import trees, weights
from hooklib.backend.checkpoints import files, shards
from hooklib.backend.checkpoints.folder import Folder, locate
from hooklib.backend.checkpoints.storable import storable
from hooklib.core import checks
from hooklib.core.errors import warn
from hooklib.core.events import CheckpointSaved, CheckpointSaving
from hooklib.run.lifecycle import Lifecycle, Saver
from hooklib.run.state import load_state, whole_state

Resume = bool | str | os.PathLike[str]
_BY_RANK = ("random", "loop")


class FolderSaver(Saver):
    """Makes itself the run's saver. `loop_state` gives what the loop adds, such as its place in the data."""

    def __init__(self, run: Lifecycle, path: str | os.PathLike[str], keep_last: int | None) -> None:
        self.keep_last = None if keep_last is None else checks.whole("keep_last", keep_last, at_least=1)
        self.run: Lifecycle = weakref.proxy(run)
        self.folder = Folder(path)
        self.loop_state: Callable[[], Any] | None = None
        self._saved_at: object = None
        run.saver, run.has_folder = self, True

    def save(self, tag: str | None) -> None:
        run, ranks = self.run, self.run.ranks
        suffix = shards.SUFFIX if run.model is not None and _is_sharded(run.model) else ".pt"
        path = ranks.on_first(lambda: self.folder.next_path(tag, run.position.epoch, run.position.step, suffix))
        run.send(CheckpointSaving, path=path)
        files.write(path, self._state(), ranks)
        if (keep_last := self.keep_last) is not None:
            ranks.on_first(lambda: self.folder.prune(path, keep_last, run.id))
        if tag is None:
            self.note_saved()
        run.send(CheckpointSaved, path=path)

    def note_saved(self) -> None:
        self._saved_at = self._moment()

    def save_last(self) -> None:
        """Save at the end of a run, unless that was just done."""
        if self._saved_at != self._moment():
            self.save(None)

    def close(self) -> None:
        self.loop_state = None
        self.folder.close()

    def _moment(self) -> object:
        return astuple(self.run.position), len(self.run.history), self.run.history.stop_reason

    def _state(self) -> dict[str, Any]:
        """Rank 0's state, with whatever differs on the others under "ranks"."""
        ranks, state = self.run.ranks, dict[str, Any]()

        def build() -> dict[str, str]:
            state.update(storable(whole_state(self.run) | {"loop": self.loop_state and self.loop_state()}))
            return {key: trees.fingerprint(value) for key, value in state["hooks"].items() if ranks.size > 1}

        digests = ranks.on_each(build)
        state["finite"] = weights.are_finite(state.get("model", {}))
        if ranks.size > 1:
            differing = [key for key, digest in digests[ranks.rank].items() if digest != digests[0].get(key)]
            hooks = {key: state["hooks"][key] for key in differing if not shards.any_in(state["hooks"][key])}
            own = {key: state[key] for key in _BY_RANK} | {"hooks": hooks, "keys": list(state["hooks"])}
            state["ranks"] = ranks.gather(trees.mapped(lambda x: x.cpu() if hasattr(x, "cpu") else x, own))
        return state


def open_and_resume(run: Lifecycle, saver: FolderSaver | None, resume: Resume) -> dict[str, Any] | None:
    """Lock the run's folder and load the checkpoint that `resume` asks for, which is returned."""
    if resume is True and saver is None:
        raise ValueError("resume=True needs a checkpoint_dir to look in. Pass one, or give resume a path.")

    def find() -> Path | None:
        if saver:
            saver.folder.open()
        path = None if resume is True or not resume else locate(resume)
        if saver and resume is True:
            path = saver.folder.newest_good()
        if saver and not (resume is True and path):
            saver.folder.check_owner(files.peek(path)["run_id"] if path else run.id)
        return path

    run.claim()
    path = run.ranks.on_first(find)
    if path is None:
        run.id = run.ranks.on_first(lambda: run.id)
        return None
    state = files.read(path, run.model, run.ranks)
    if len(state.get("ranks", ())) == run.ranks.size:
        own = state["ranks"][run.ranks.rank]
        hooks = state["hooks"] | own["hooks"]
        state |= {key: own[key] for key in _BY_RANK} | {"hooks": {key: hooks[key] for key in own["keys"]}}
    load_state(run, state, str(path))
    if saver and path in saver.folder.listing()[:1]:
        saver.note_saved()
    if not state.get("finite", True):
        warn(f"The weights in {path} are not finite. The last finite ones are kept too: give resume their path.")
    return state


def _is_sharded(model: Any) -> bool:
    return hasattr(model, "state_dict") and shards.any_in(model.state_dict())
