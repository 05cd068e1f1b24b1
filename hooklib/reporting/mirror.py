"""Log files that are written on this machine, and copied to a store as they grow."""

from __future__ import annotations

import threading
from contextlib import ExitStack

from hooklib.backend import stores


class Mirror:
    """An object cannot be appended to, so each file is uploaded whole, on a thread, and only in its latest state."""

    def __init__(self, url: stores.Url) -> None:
        self._url = url
        self._stack = ExitStack()
        self.folder = self._stack.enter_context(stores.scratch_folder())
        self._waiting: dict[str, bytes] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def update(self, is_complete: bool = False) -> int:
        """Returns the files' size. Those that are complete are then deleted here."""
        files = {file: file.read_bytes() for file in self.folder.iterdir()}
        with self._lock:
            self._waiting |= {file.name: content for file, content in files.items()}
            if self._thread is None:
                self._thread = threading.Thread(target=self._upload_in_background, name="hooklib-mirror")
                self._thread.start()
        for file in files if is_complete else ():
            file.unlink()
        return sum(map(len, files.values()))

    def close(self) -> None:
        """Raise unless all has arrived."""
        with self._stack:
            self.update()
            if thread := self._thread:
                thread.join()
            self._upload()

    def _upload_in_background(self) -> None:
        try:
            self._upload()
        except stores.StoreError:  # it stays in line for the next update, and `close` raises
            self._thread = None

    def _upload(self) -> None:
        while waiting := self._next():
            name, content = waiting
            (self._url / name).write_bytes(content)
            with self._lock:
                if self._waiting[name] is content:
                    del self._waiting[name]

    def _next(self) -> tuple[str, bytes] | None:
        with self._lock:
            if not self._waiting:
                self._thread = None
            return next(iter(self._waiting.items()), None)
