"""One write at a time, on a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable

from hooklib.backend.ranks import Ranks
from hooklib.core.errors import warn


class BackgroundWrite:
    """One that fails raises once, and is made again when it is next waited for."""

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
