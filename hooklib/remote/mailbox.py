"""The files through which a sender and a run talk. Only those who can write to the folder can do that.

A sender writes a command. The run takes it by deleting it, or the sender withdraws it by deleting it, so only one of
the two can happen. The run then writes an answer.
"""

from __future__ import annotations

import json
import os
import stat
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
from attrs import frozen

from hooklib.core import checks
from hooklib.core.directives import TrainingDirective, actions, keywords, save, stop
from hooklib.core.text.reprs import printable

LARGEST = 4096  # bytes of a command
_COMMAND = ".hooklib-command-"
_ANSWER = ".hooklib-answer-"
_TOUCHED = {"save": save(), "stop": stop("a file named stop was put in the folder")}
_ALLOWED = {"stop_after_step", "save_tags", "lr_scales", "parameter_group_updates"}


@frozen
class Letter:
    name: str
    content: bytes

    def directive(self) -> TrainingDirective:
        """Raises `ValueError` if it holds none that a person may give."""
        if self.name in _TOUCHED:
            return _TOUCHED[self.name]
        if len(self.content) > LARGEST:
            raise ValueError(f"A command may have {LARGEST} bytes. Shorten its reason.")
        try:
            data = json.loads(self.content)
            reason = data.pop("reason", None)
            directive = TrainingDirective(**data, reason=reason and printable(reason))
        except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"The command is malformed: {error}") from error
        check_is_allowed(directive)
        return directive


def check_is_allowed(directive: TrainingDirective) -> None:
    updates = directive.parameter_group_updates.values()
    if (
        not actions(directive)
        or set(actions(directive)) - _ALLOWED
        or any(list(values) != ["lr"] for values in updates)
    ):
        raise ValueError("A command is one of stop, save, scale_lr and set_lr.")
    for values in updates:
        try:
            checks.number("set_lr's value", values["lr"])
        except (TypeError, ArithmeticError) as error:
            raise ValueError(str(error)) from error


class Mailbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lock_file = folder / ".hooklib-remote.lock"

    def is_live(self) -> bool:
        """Whether a run holds the lock, which the system drops when that dies. This writes nothing."""
        try:
            if sys.platform == "win32":
                self.lock_file.stat()
                with filelock.FileLock(self.lock_file, blocking=False):
                    return False
            import fcntl

            with open(self.lock_file, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, filelock.Timeout):
            return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        return False

    # The sender's side

    def post(self, directive: TrainingDirective) -> str:
        """Returns the command's name."""
        content = json.dumps(keywords(directive))
        name = f"{_COMMAND}{time.time_ns()}-{uuid.uuid4().hex}"
        Letter(name, content.encode()).directive()
        put(self.folder / name, content)
        return name

    def withdraw(self, name: str) -> bool:
        """False if it is not there any more."""
        try:
            (self.folder / name).unlink()
        except FileNotFoundError:
            return False
        return True

    def pop_answer(self, name: str) -> dict[str, Any] | None:
        path = self._answer_to(name)
        try:
            answer: dict[str, Any] = json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        with suppress(OSError):  # in a sticky folder, it is the run's
            path.unlink()
        return answer

    # The run's side

    def take(self) -> Letter | None:
        """The oldest command. A folder that is gone has none."""
        for name in self._waiting():
            with suppress(OSError):  # it has been withdrawn
                content = self._read(name)
                (self.folder / name).unlink()
                return Letter(name, content)
        return None

    def answer(self, letter: Letter, **answer: Any) -> None:
        if letter.name not in _TOUCHED:
            with suppress(OSError):  # the sender then finds the folder gone, or waits in vain
                put(self._answer_to(letter.name), json.dumps(answer))

    def clear(self) -> int:
        """Returns how many commands there were."""
        for path in self.folder.glob(f"{_ANSWER}*"):
            path.unlink(missing_ok=True)
        return sum(map(self.withdraw, self._waiting()))

    def _waiting(self) -> list[str]:
        try:
            names = sorted(name for name in os.listdir(self.folder) if name.startswith(_COMMAND) or name in _TOUCHED)
        except OSError:
            return []
        return list(filter(self._is_a_command, names))

    def _is_a_command(self, name: str) -> bool:
        """A folder named save is the user's own, and so is a file of that name with anything in it."""
        try:
            found = (self.folder / name).lstat()
        except OSError:
            return False
        return stat.S_ISREG(found.st_mode) and (name not in _TOUCHED or found.st_size <= len("\r\n"))

    def _read(self, name: str) -> bytes:
        with suppress(PermissionError), open(self.folder / name, "rb") as file:
            return file.read(LARGEST + 1)
        return b""

    def _answer_to(self, name: str) -> Path:
        return self.folder / f"{_ANSWER}{name.removeprefix(_COMMAND)}"


def put(path: Path, text: str) -> None:
    """So that a reader sees all of it or none. A folder that was deleted is not made again."""
    temporary = path.with_name(f".hooklib-draft-{uuid.uuid4().hex}")
    try:
        temporary.write_text(text, encoding="utf-8")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
