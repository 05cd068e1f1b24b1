"""A run's side of its folder.

What happens after the hook's call, such as a line in the journal, is written by a timer, so that a slow step delays no
status and no answer. No thread runs otherwise, since each of its turns slows a quick loop.
"""

from __future__ import annotations

import logging
import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import filelock
from attrs import frozen

from hooklib.core.directives import TrainingDirective
from hooklib.core.errors import warn
from hooklib.remote.mailbox import Letter, Mailbox
from hooklib.remote.status import Standing, StatusWriter
from hooklib.run.history.history import History
from hooklib.run.history.journal import Decision, dump_decision

_DELAY = 0.25  # seconds
_WAIT_FOR_THE_LOCK = 1.0  # seconds, since a sender holds it for a moment
_OPEN: weakref.WeakValueDictionary[tuple[Path, int], Desk] = weakref.WeakValueDictionary()  # by folder and thread


@frozen
class _Taken:
    letter: Letter
    directive: TrainingDirective
    step: int
    earlier: int  # the entries in the journal


class Desk:
    """It holds the folder from when it is built. A newer one in the same thread takes that over."""

    def __init__(self, folder: Path, history: History, standing: Standing) -> None:
        self.mailbox = Mailbox(folder)
        self.standing = standing
        self.is_open = False
        self._history = history
        self._taken: _Taken | None = None
        self._writing = threading.Lock()
        self._has_a_timer = False
        self._process = os.getpid()
        key = folder.resolve(), threading.get_ident()
        if earlier := _OPEN.get(key):
            earlier.close()
        folder.mkdir(parents=True, exist_ok=True)
        self._take_the_folder()
        if count := self.mailbox.clear():
            warn(
                f"{count} command{'s' * (count > 1)} in {folder} came before this run started, and will not be obeyed."
            )
        self._status.write(standing)
        self.is_open = True
        _OPEN[key] = self

    def take(self) -> Letter | None:
        """One at a time. This also brings the status up to date."""
        self.write()
        return self.mailbox.take() if self.is_open and self._taken is None else None

    def refuse(self, letter: Letter, why: str) -> None:
        logging.getLogger("hooklib").warning("Remote refuses a command. %s", why)
        self.mailbox.answer(letter, refusal=why)

    def await_the_journal(self, letter: Letter, directive: TrainingDirective, step: int) -> None:
        """The sender is answered once the run has carried it out."""
        self._taken = _Taken(letter, directive, step, len(self._history.decisions))
        self.write_soon()

    def write_soon(self) -> None:
        if not self._has_a_timer:
            self._has_a_timer = True
            timer = threading.Timer(_DELAY, self._write_late)
            timer.daemon = True
            timer.start()

    def write(self) -> None:
        """Nothing here may end the run. What fails is tried again the next time."""
        with self._writing, suppress(OSError, ValueError):
            if not self.is_open:
                return
            if not self.mailbox.lock_file.exists() and self.mailbox.folder.is_dir():  # it was deleted, and is back
                self._lock.release()
                self._take_the_folder()
            self._status.write(self.standing)
        self._answer()

    def close(self) -> None:
        if not self.is_open or self._process != os.getpid():
            return
        self.write()
        with self._writing:
            self.is_open = False
            if self._taken:
                self.mailbox.answer(self._taken.letter, refusal="It has ended before it could carry the command out.")
            self._lock.release()

    def _write_late(self) -> None:
        self._has_a_timer = False
        self.write()
        if self._taken and self.is_open:
            self.write_soon()

    def _take_the_folder(self) -> None:
        self._lock = filelock.FileLock(self.mailbox.lock_file, _WAIT_FOR_THE_LOCK, thread_local=False)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise ValueError(f"Another live run's Remote uses {self.mailbox.folder}. Give each run its own.") from None
        self._status = StatusWriter(self.mailbox.folder, self._history)

    def _answer(self) -> None:
        if self._taken is None:
            return
        with self._writing:
            if (taken := self._taken) and (decision := self._decision_for(taken)):
                self.mailbox.answer(taken.letter, decision=dump_decision(decision))
                self._taken = None

    def _decision_for(self, taken: _Taken) -> Decision | None:
        """After very many, the journal counts like directives in one entry."""
        decisions = self._history.decisions
        new = [decision for decision in decisions[taken.earlier :] if decision.directive == taken.directive]
        counted = [decision for decision in decisions if decision.hook == "Remote" and decision.last_step == taken.step]
        return next(reversed(counted + new), None)
