"""The locks of a buffer, between threads and between processes."""

import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

_LIVING: "weakref.WeakSet[Any]" = weakref.WeakSet()
_FORKING = threading.RLock()
_held: list[Any] = []


def thread_lock() -> Any:
    """A lock that a fork waits for. So a child gets no half-changed buffer, and no lock without an owner."""
    lock = threading.RLock()
    with _FORKING:
        _LIVING.add(lock)
    return lock


def _before_fork() -> None:
    _FORKING.acquire()
    for lock in list(_LIVING):
        lock.acquire()
        _held.append(lock)


def _after_fork() -> None:
    while _held:
        _held.pop().release()
    _FORKING.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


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
        self._threads, self._file, self._process = thread_lock(), FileLock(self._path), os.getpid()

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
