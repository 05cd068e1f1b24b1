"""Object storage through fsspec: a `Url` that acts like a `Path`, and local copies of what it names."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from typing import IO, Any

import filelock

from hooklib.core.errors import CheckpointError

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)(://|::|:/)")
_CREDENTIALS = re.compile(r"://[^/]*:.*@|^https?://[^/]*@|[?#].*=")
_SCRATCH = "hooklib-scratch-"
_SMALL_READ = 2**16  # bytes


class StoreError(CheckpointError):
    """The store has not done what was asked. That says nothing of what it holds."""


def location(name: str, value: str | os.PathLike[str]) -> Path | Url:
    """What a user has given as `name`. An error never repeats it, since it may hold a secret."""
    text = os.fspath(value)
    match = _SCHEME.match(text)
    if match is None:
        return Path(text).expanduser()
    scheme, separator = match.groups()
    if separator != "://":
        raise ValueError(f"{name} is no plain URL. Give it as text, like '{scheme}://bucket/run', and not as a Path.")
    if scheme in ("file", "local"):
        return Path(text[match.end() :]).expanduser()
    if _CREDENTIALS.search(text):
        raise ValueError(
            f"{name} is a URL with credentials or options in it, which logs would show. "
            "Leave them out, and put them in the environment or in fsspec's configuration."
        )
    import fsspec

    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise ImportError(f"{name} is a URL whose driver is missing: {error}.") from error
    except ValueError:
        raise ValueError(f"{name} is a URL, but fsspec has no driver for {scheme}://. Check its spelling.") from None
    return Url(text.rstrip("/"))


class Url(str):
    """An object in a store, or a folder of them. Each look asks the store, and no name is taken for a pattern."""

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Url:
        return Url(self.rpartition("/")[0])

    def __truediv__(self, name: str) -> Url:
        return Url(f"{self}/{name}")

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def iterdir(self) -> list[Url]:
        """A store has no empty folders, so a missing one counts as empty."""
        with self._reaching("list") as (store, path), suppress(FileNotFoundError):
            entries = [entry.strip("/") for entry in store.ls(path, detail=False)]
            return [self / entry.rpartition("/")[2] for entry in entries if entry != path.strip("/")]
        return []

    def unlink(self) -> None:
        with self._reaching("delete") as (store, path), suppress(FileNotFoundError):
            store.rm_file(path)

    def create_from(self, source: Path) -> bool:
        """Upload a whole file, since a stream is committed even if it fails. Returns false if the name is taken."""
        with self._reaching("write") as (store, path), suppress(FileExistsError):
            store.put_file(str(source), path, mode="create")
            return True
        return False

    def write_bytes(self, content: bytes) -> None:
        with self._reaching("write") as (store, path):
            store.pipe_file(path, content)

    def try_a_write(self) -> None:
        """Raise unless objects can be created in this folder, and deleted. A missing bucket is never created."""
        trial = self / f".hooklib.trial-{uuid.uuid4().hex}"
        with scratch_folder() as scratch:
            (scratch / trial.name).write_bytes(bytes(512))
            trial.create_from(scratch / trial.name)
        trial.unlink()

    def download(self, target: Path) -> None:
        with self._reaching("read") as (store, path):
            store.get_file(path, str(target))

    @contextmanager
    def reading_parts(self) -> Iterator[IO[bytes]]:
        with self._reaching("read") as (store, path), store.open(path, block_size=_SMALL_READ) as file:
            yield file

    def _kind(self) -> str | None:
        with self._reaching("read") as (store, path), suppress(FileNotFoundError):
            return str(store.info(path)["type"])
        return None

    @contextmanager
    def _reaching(self, verb: str) -> Iterator[tuple[Any, str]]:
        if sys.is_finalizing():  # fsspec's thread has ended, so this would wait for ever
            raise StoreError(f"Could not {verb} {self}: Python is exiting. Stand the loop in `with run:`.")
        import fsspec

        try:
            store, path = fsspec.core.url_to_fs(str(self))
            store.invalidate_cache()
            yield store, path
        except Exception as error:
            raise StoreError(
                f"Could not {verb} {self}: {str(error).rstrip('.') or type(error).__name__}. Check that the bucket "
                "exists and can be reached, and that the credentials allow this. Earlier checkpoints are untouched."
            ) from error


Location = Path | Url


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. It is locked, so that the next process can remove one that a killed process has left."""
    for lock_file in Path(tempfile.gettempdir()).glob(f"{_SCRATCH}*.lock"):
        with suppress(OSError), _owning(lock_file):  # a live one times out
            pass
    with _owning(Path(tempfile.gettempdir(), f"{_SCRATCH}{uuid.uuid4().hex}.lock"), wait=True) as folder:
        folder.mkdir(mode=0o700)
        yield folder


@contextmanager
def _owning(lock_file: Path, wait: bool = False) -> Iterator[Path]:
    with filelock.FileLock(lock_file, thread_local=False, blocking=wait):
        try:
            yield lock_file.with_suffix("")
        finally:
            shutil.rmtree(lock_file.with_suffix(""), ignore_errors=True)
            with suppress(OSError):  # Windows deletes it at the release
                lock_file.unlink()


class _Download(ExitStack):
    url: Url | None = None
    file: Path


_DOWNLOAD: ContextVar[_Download] = ContextVar("download")


@contextmanager
def downloading() -> Iterator[None]:
    """The context in which `local` works. It keeps the latest download, and no other."""
    with _Download() as download:
        token = _DOWNLOAD.set(download)
        try:
            yield
        finally:
            _DOWNLOAD.reset(token)


def local(path: Location) -> Path:
    """The file on this machine."""
    if isinstance(path, Path):
        return path
    download = _DOWNLOAD.get()
    if download.url != path:
        download.close()
        download.url = None
        download.file = download.enter_context(scratch_folder()) / path.name
        path.download(download.file)
        download.url = path
    return download.file
