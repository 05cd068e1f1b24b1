"""One live run to a folder. The system drops the lock when its process dies."""

from __future__ import annotations

import errno
import gc
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from hooklib.core.errors import CheckpointError, warn

_HELD: WeakValueDictionary[Path, Lock] = WeakValueDictionary()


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
            if self.holds():
                self._path.unlink()
        self.let_go()
        del _HELD[self._path]

    def holds(self) -> bool:
        """False once the file has been deleted, or its folder."""
        if self._file.closed or not self._path.exists():
            return False
        return os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())

    def let_go(self) -> None:
        self._file.close()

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
        return self.holds()


def _lock(descriptor: int) -> None:
    """The lock is that of this open file. A process's own would go whenever a backup closes the file."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        if sys.platform == "linux":
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _let_go_in_child() -> None:
    """A loader's worker may outlive a killed run, and must not keep its lock."""
    for lock in _HELD.values():
        lock.let_go()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_let_go_in_child)
