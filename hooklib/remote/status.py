"""The files in which a `Remote` says where its run stands: a small status, and the rows."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from attrs import asdict, frozen

from hooklib.remote.mailbox import put
from hooklib.run.history.history import History
from hooklib.run.history.journal import dump_decision, load_decision

_STATUS = ".hooklib-status.json"
_ROWS = ".hooklib-rows.jsonl"
_VERSION = 1
_DECISIONS = 200  # the latest


@frozen
class Standing:
    epoch: int = 0
    step: int = 0
    lr: float | None = None
    ended: str | None = None  # the reason, if the run has said so
    checkpoint_dir: str | None = None


class StatusWriter:
    """It writes each row once, but for the last. Hooks may still edit that, so it goes into the status."""

    def __init__(self, folder: Path, history: History) -> None:
        self._folder = folder
        self._history = history
        self._rows: int | None = None  # in the file, if that is known
        self._written: object = None

    def write(self, standing: Standing) -> None:
        history = self._history
        decisions = history.decisions[-_DECISIONS:]
        settled = max(len(history.rows) - 1, 0)
        last = [dict(row) for row in history.rows[settled : settled + 1]]
        news = standing, decisions, history.stop_reason, settled, last
        if news == self._written:
            return
        self._write_rows(settled)
        status = {"version": _VERSION, "standing": asdict(standing), "rows": settled, "last": last}
        journal = {"decisions": list(map(dump_decision, decisions)), "stop_reason": history.stop_reason}
        put(self._folder / _STATUS, json.dumps(status | journal))
        self._written = news

    def _write_rows(self, count: int) -> None:
        known, self._rows = self._rows, None
        goes_on = known is not None and known <= count
        rows = self._history.rows[known if goes_on else 0 : count]
        text = "".join(f"{json.dumps(dict(row))}\n" for row in rows)
        if not goes_on:
            put(self._folder / _ROWS, text)
        elif text:
            with open(self._folder / _ROWS, "a", encoding="utf-8") as file:
                file.write(text)
        self._rows = count


def read(folder: Path) -> tuple[Standing, History] | None:
    """None if no `Remote` has been there."""
    if not (folder / _STATUS).is_file():
        return None
    try:
        status: dict[str, Any] = json.loads((folder / _STATUS).read_bytes())
        if status["version"] != _VERSION:
            raise ValueError("it is of a newer hooklib")
        lines = (folder / _ROWS).read_bytes().splitlines()[: status["rows"]]
        rows = [*map(json.loads, lines), *status["last"]]
        decisions = list(map(load_decision, status["decisions"]))
        return Standing(**status["standing"]), History(rows, decisions, status["stop_reason"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"The status in {folder} cannot be read ({error}). Give a checkpoint or a log.") from error
