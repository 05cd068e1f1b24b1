"""Ctrl-C and SIGTERM: noted when they come, and acted on where the run can be resumed exactly."""

from __future__ import annotations

import _thread
import functools
import os
import signal
import sys
import threading
from types import FrameType
from typing import Any

from hooklib.backend.ranks import Ranks

_FROZEN = "stop after "
_INSTALLED: list[Signals] = []  # in this process, the latest last


class Signals:
    def __init__(self, ranks: Ranks) -> None:
        self.received: int | None = None
        self.needs_polling = False
        self._ranks = ranks
        self._key = ""
        self._polls = 0
        self._earlier: dict[int, Any] = {}

    def install(self, only_ctrl_c: bool = False) -> None:
        if self._key:
            return
        self.needs_polling = self._ranks.size > 1  # another rank may have had one
        self._key = f"hooklib/signal/{self._ranks.on_first(lambda: os.urandom(8).hex())}"
        if threading.current_thread() is threading.main_thread():
            _INSTALLED.append(self)
            for number in (signal.SIGINT,) if only_ctrl_c else (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._earlier[number] = signal.signal(number, self._receive)

    def restore(self) -> None:
        self._key = ""
        self._polls = 0
        if threading.current_thread() is threading.main_thread():
            while self._earlier:
                signal.signal(*self._earlier.popitem())
            if self in _INSTALLED:
                _INSTALLED.remove(self)

    def forget(self) -> None:
        """The run goes on after the one that came."""
        self.received = None
        self.needs_polling = False

    def pass_on(self) -> None:
        """Once the run is saved and the handlers are restored, call the script's own, as one that requeues the job."""
        if self.received:
            _call_if_the_scripts(signal.getsignal(self.received), self.received)

    def has_come(self) -> bool:
        """Whether this rank has had one."""
        return self.received is not None

    def check(self) -> None:
        """Raise if any rank has had a signal. All ranks must call this together."""
        if self.needs_polling and (number := int(self._ranks.maximum(self.received or 0)[0])):
            raise Signalled(number)

    def poll(self) -> None:
        """The same after an update, without a collective.

        Under NCCL, one rank's host may be steps ahead of another's. So they keep a post of the furthest update after
        which any has gone on. A signalled rank freezes that post, and all stop after the next update beyond it.
        """
        if self._ranks.size == 1:
            self.check()
            return
        self._polls += 1
        posted = self._ranks.swap(self._key, str(self._polls - 1 or ""), str(self._polls))
        while self.received and not posted.startswith(_FROZEN):
            posted = self._ranks.swap(self._key, posted, _FROZEN + posted)
        if posted.startswith(_FROZEN) and self._polls > int(posted.removeprefix(_FROZEN)):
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


def raise_outside_the_generator(number: int) -> None:
    """A generator that is being closed cannot raise. So the signal comes again, until the code around it gets it."""
    if threading.current_thread() is not threading.main_thread():
        return

    class Again:
        __del__ = staticmethod(functools.partial(_thread.interrupt_main, signal.Signals(number)))

    def deliver(*_: Any) -> Again:
        if isinstance(sys.exception(), GeneratorExit):
            return Again()  # which is dropped once this handler is over, so that it does not interrupt itself
        signal.signal(number, earlier)
        _call_if_the_scripts(earlier, number)
        raise Signalled(number).outcome()

    earlier = signal.signal(number, deliver)
    _thread.interrupt_main(signal.Signals(number))


def _call_if_the_scripts(handler: Any, number: int) -> None:
    if callable(handler) and handler is not signal.default_int_handler:
        handler(number, sys._getframe())


def _restore_in_a_child() -> None:
    """A forked process is no part of the run, and must die of `terminate()`."""
    for signals in _INSTALLED[::-1]:
        signals.restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_a_child)
