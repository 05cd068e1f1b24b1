"""One live run to a folder. The system drops the lock when its process dies."""

from __future__ import annotations

import errno
import gc
import os
import sys
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from hooklib.core.errors import CheckpointError, warn

_HELD: WeakValueDictionary[Path, Lock] = WeakValueDictionary()  # the system's lock is by process, not by run


class Lock:
    def __init__(self, folder: Path) -> None:
        self._path = folder.resolve() / ".hooklib.lock"
        busy = CheckpointError(
            f"Another live run is using {folder}. Wait for it or close it, or choose another checkpoint_dir."
        )
        if self._path in _HELD:
            gc.collect()
        if _HELD.setdefault(self._path, self) is not self:
            raise busy
        try:
            while not self._acquire():
                self._file.close()
        except OSError as error:
            del _HELD[self._path]
            raise busy if isinstance(error, BlockingIOError) else error from None

    def release(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        self._file.close()
        del _HELD[self._path]

    def _acquire(self) -> bool:
        """False if the file that was locked has meanwhile been deleted by its last holder."""
        self._file = open(self._path, "ab")  # noqa: SIM115 (it stays open as long as the lock is held)
        try:
            _lock(self._file.fileno())
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                self._file.close()
                raise BlockingIOError from error
            warn(f"{self._path.parent} cannot be locked ({error}). Make sure that no other run uses it.")
        return self._path.exists() and os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, loader workers do not inherit it
