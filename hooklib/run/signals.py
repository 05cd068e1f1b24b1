"""Ctrl-C and SIGTERM: noted when they come, and acted on where the run can be resumed exactly."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType
from typing import Any

from hooklib.backend.ranks import Ranks

_FROZEN = "stop after "


class Signals:
    def __init__(self, ranks: Ranks) -> None:
        self.received: int | None = None
        self.needs_polling = False
        self._ranks = ranks
        self._key = ""
        self._passed = ""  # the last batch after which this rank went on
        self._earlier: dict[int, Any] = {}

    def install(self) -> None:
        self.needs_polling = self._ranks.size > 1  # another rank may have had one
        self._key = f"hooklib/signal/{self._ranks.on_first(lambda: os.urandom(8).hex())}"
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._earlier[number] = signal.signal(number, self._receive)

    def restore(self) -> None:
        if threading.current_thread() is threading.main_thread():
            while self._earlier:
                signal.signal(*self._earlier.popitem())

    def has_come(self) -> bool:
        """Whether this rank has had one."""
        return self.received is not None

    def check(self) -> None:
        """Raise if any rank has had a signal. All ranks must call this together."""
        if self.needs_polling and (number := int(self._ranks.maximum(self.received or 0)[0])):
            raise Signalled(number)

    def poll(self, batch: int) -> None:
        """The same after an update, without a collective.

        Under NCCL, one rank's host may be steps ahead of another's. So they keep a post of the furthest batch after
        which any has gone on. A signalled rank freezes that post, and all stop after the next update beyond it.
        """
        if self._ranks.size == 1:
            self.check()
            return
        posted = self._ranks.swap(self._key, self._passed, str(batch))
        self._passed = str(batch)
        while self.received and not posted.startswith(_FROZEN):
            posted = self._ranks.swap(self._key, posted, _FROZEN + posted)
        if posted.startswith(_FROZEN) and batch > int(posted.removeprefix(_FROZEN)):
            self.check()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number
        self.needs_polling = True
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            # Loader workers may have had the signal too, and torch would raise wherever we happen to be.
            self._earlier[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)


class Signalled(BaseException):
    """Unwinds the loop from a point at which it can be resumed."""

    def outcome(self) -> BaseException:
        """What the user's code then sees."""
        return KeyboardInterrupt() if self.args[0] == signal.SIGINT else SystemExit(128 + self.args[0])
