"""What differs between a folder of checkpoints on a disk, and one in a store."""

from __future__ import annotations

import gc
import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import filelock

from hooklib.backend import stores
from hooklib.core.errors import CheckpointError, warn
from hooklib.core.text import writing


class Disk:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: _Lock | None = None

    def open(self) -> None:
        """Create and lock the folder."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = _Lock(self.path)
            self._try_a_write()
        except CheckpointError:
            raise
        except OSError as error:
            self.close()
            raise CheckpointError(
                f"Cannot write to {self.path}: {error}. Make room, or choose another checkpoint_dir."
            ) from error

    def has_lost_its_lock(self) -> bool:
        return self._lock is not None and not self._lock.holds()

    def close(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def names(self) -> list[str]:
        return os.listdir(self.path)

    def refresh(self) -> None:
        """`names` looks anew each time."""

    def remove(self, name: str) -> None:
        path = self.path / name
        if path.exists():
            hidden = path if name.startswith(".") else path.rename(self.path / f".{name}.tmp")
            writing.delete(hidden)  # so that none is ever half there

    def check_room(self, needed: int) -> None:
        _check_room(self.path, needed, "choose another checkpoint_dir")

    def _try_a_write(self) -> None:
        trial = self.path / ".hooklib.trial"
        try:
            trial.write_bytes(bytes(512))
        finally:
            trial.unlink(missing_ok=True)


class Store:
    """It has no lock. Its names are listed at the start and after each write, so that no other moment waits for it."""

    def __init__(self, url: stores.Url, in_background: bool) -> None:
        self.path = url
        self._in_background = in_background
        self._names: list[str] | None = None
        self._unwanted: set[str] = set()  # until they are known to be gone
        self._deleter: threading.Thread | None = None
        self._failure: CheckpointError | None = None  # of the last deletion

    def open(self) -> None:
        self.path.try_a_write()
        self.refresh()

    def has_lost_its_lock(self) -> bool:
        return False

    def close(self) -> None:
        self._wait_for_the_deleter()
        self._names = None
        failure, self._failure = self._failure, None
        if failure:
            warn(f"{len(self._unwanted)} checkpoints that were replaced are still there. {failure}")

    def names(self) -> list[str]:
        if self._names is None:
            self.refresh()
        return [name for name in self._names or () if name not in self._unwanted]

    def refresh(self) -> None:
        self._wait_for_the_deleter()
        self._names = [url.name for url in self.path.iterdir()]
        self._unwanted &= set(self._names)

    def remove(self, name: str) -> None:
        """What cannot be deleted now is tried again with the next."""
        self._unwanted.add(name)
        if not self._in_background:
            self._delete(None)
            return
        self._deleter = threading.Thread(target=self._delete, args=[self._deleter], name="hooklib-delete")
        self._deleter.start()

    def check_room(self, needed: int) -> None:
        with stores.scratch_folder() as scratch:
            _check_room(scratch, needed, "set TMPDIR to another place for the copy that is uploaded")

    def _delete(self, earlier: threading.Thread | None) -> None:
        if earlier:
            earlier.join()
        self._failure = None
        try:
            for name in list(self._unwanted):
                (self.path / name).unlink()
                self._names = [other for other in self._names or () if other != name]
                self._unwanted.discard(name)
        except CheckpointError as error:
            self._failure = error

    def _wait_for_the_deleter(self) -> None:
        if self._deleter:
            self._deleter.join()


def _check_room(folder: Path, needed: int, remedy: str) -> None:
    """Some mounts tell nothing of their size."""
    total, _, free = shutil.disk_usage(folder)
    if total and free < needed:
        raise CheckpointError(
            f"The disk of {folder} has {free:,} bytes free, and the weights alone take {needed:,}. "
            f"Make room, or {remedy}."
        )


class _Lock:
    """One live run to a folder. The system drops the lock when its process dies."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / ".hooklib.lock"
        self._lock = filelock.FileLock(self._path, thread_local=False, blocking=False, fallback_to_soft=False)
        if not self._acquire():
            gc.collect()  # a run that nobody refers to any more may hold it
            if not self._acquire():
                raise CheckpointError(
                    f"Another live run is using {folder}. Wait for it or close it, or choose another checkpoint_dir."
                )
        self._locked_file = self._path.stat()

    def holds(self) -> bool:
        """False once the file has been deleted, or its folder."""
        return self._path.exists() and os.path.samestat(self._locked_file, self._path.stat())

    def release(self) -> None:
        with suppress(OSError):
            if self._lock.is_locked and self.holds():
                self._path.unlink()
        self._lock.release()

    def _acquire(self) -> bool:
        try:
            self._lock.acquire()
        except filelock.Timeout:
            return False
        except OSError as error:
            self._path.touch()  # which raises if the folder cannot be written to at all
            warn(f"{self._path.parent} cannot be locked ({error}). Make sure that no other run uses it.")
        return True
