"""What a path on the command line means: a run's folder, a checkpoint, a history or a log."""

from __future__ import annotations

import re
from pathlib import Path

from attrs import frozen

from hooklib.backend import stores
from hooklib.backend.checkpoints.names import Name, newest_first
from hooklib.backend.stores import Location
from hooklib.core.errors import CheckpointError
from hooklib.remote import status
from hooklib.remote.mailbox import Mailbox
from hooklib.run.history.history import History, load_history, recorded

_OF_A_HOST = re.compile(r".*\.ckpt|checkpoint-\d+")
_ENDINGS = {"normal_completion": "finished", None: "killed"}


@frozen
class Source:
    history: History
    state: str  # in a word or two
    epoch: int
    step: int
    lr: float | None
    checkpoints: list[str]  # the newest first

    @classmethod
    def at_its_last_row(cls, history: History, state: str, checkpoints: list[str]) -> Source:
        row = history.rows[-1] if history.rows else {}
        return cls(history, state, row.get("epoch", 0), row.get("step", 0), row.get("lr"), checkpoints)


@stores.downloading()
def read(text: str) -> Source:
    path = stores.location("The path", text)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    checkpoints = _checkpoints_in(path)
    if isinstance(path, Path) and (watched := _watched(path, checkpoints)):
        return watched
    if checkpoints:
        return _checkpoint(path if newest_first(checkpoints) else path / checkpoints[0], checkpoints)
    if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".dcp") or (path.is_dir() and (path / "optimizer.pt").exists()):
        return _checkpoint(path, [])
    if isinstance(path, stores.Url) and path.is_dir():
        raise ValueError(f"{path} has no checkpoints. Give the URL of one, or of a log file.")
    return Source.at_its_last_row(recorded(stores.local(path))[0], "a log", [])


def _checkpoints_in(path: Location) -> list[str]:
    names = [entry.name for entry in path.iterdir()] if path.is_dir() else []
    of_a_host = filter(_OF_A_HOST.fullmatch, names)
    return newest_first(names) or sorted(of_a_host, key=_last_number, reverse=True)


def _last_number(name: str) -> int:
    """A host's names end in the step."""
    return int(["0", *re.findall(r"\d+", re.sub(r"-v\d+\.ckpt$", "", name))][-1])


def _watched(folder: Path, checkpoints: list[str]) -> Source | None:
    """None unless a `Remote` has the latest word. The run may have gone on without it."""
    is_live = Mailbox(folder).is_live()
    found = status.read(folder)
    if found is None:
        return None
    standing, history = found
    if not is_live and any(Name.of(name).place[1] > standing.step for name in newest_first(checkpoints)):
        return None
    state = "live" if is_live else _ENDINGS.get(standing.ended, str(standing.ended))
    checkpoints = checkpoints or _checkpoints_in(Path(standing.checkpoint_dir or folder))
    return Source(history, state, standing.epoch, standing.step, standing.lr, checkpoints)


def _checkpoint(path: Location, checkpoints: list[str]) -> Source:
    from hooklib.backend.checkpoints import files, hosts
    from hooklib.backend.checkpoints.folder import locate
    from hooklib.backend.ranks import Ranks

    if (of_a_host := hosts.read(path)) is not None:
        if not of_a_host["history"]:
            raise CheckpointError(f"{path} holds no state of hooklib's. Give the host's log in its place.")
        return Source.at_its_last_row(load_history(of_a_host["history"]), "a checkpoint", checkpoints)
    state = files.read(locate(path), None, Ranks(), only=("history", "position"))
    last = Source.at_its_last_row(load_history(state["history"]), "a checkpoint", checkpoints)
    return Source(last.history, last.state, state["position"]["epoch"], state["position"]["step"], last.lr, checkpoints)
