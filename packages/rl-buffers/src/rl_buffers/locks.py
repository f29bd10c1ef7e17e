"""The locks of buffers whose state is in files."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


class OwnerLock:
    """Keeps out forked children, whose maps of the files would be the parent's own and not a copy."""

    def __init__(self) -> None:
        self._threads, self._process = threading.Lock(), os.getpid()

    def __enter__(self) -> None:
        if self._process != os.getpid():
            raise RuntimeError("This buffer's files belong to another process. Use Storage(shared=True).")
        self._threads.acquire()

    def __exit__(self, *exception: object) -> None:
        self._threads.release()


class SharedLock:
    """A file lock, which the system releases if its holder dies. Calls `on_acquire` each time it is taken."""

    def __init__(self, path: Path, on_acquire: Callable[[], None]) -> None:
        self._path, self._on_acquire = path, on_acquire
        self._process: int | None = None
        self._make_locks()

    def _make_locks(self) -> None:
        self._threads, self._file, self._process = threading.Lock(), FileLock(self._path), os.getpid()

    def __enter__(self) -> None:
        if self._process != os.getpid():  # Locks do not survive a fork.
            self._make_locks()
        self._threads.acquire()
        try:
            self._file.acquire(poll_interval=2e-4)
            self._on_acquire()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        self._file.release()
        self._threads.release()
