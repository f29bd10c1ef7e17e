"""Named arrays of bytes, in RAM or in files. They hold all the state of a buffer."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

import numpy as np

from .ram import free_ram

_CACHE_LINE = 64


class Memory:
    """Arrays start as zeros. In RAM, they take up room only where they are written.

    With a `folder` they are files, which other processes can map by the same names. Arrays in `saved` start
    with those contents instead, and if `in_place` is set, the payload is served from them without a copy.
    """

    def __init__(
        self, folder: Path | None = None, saved: dict[str, np.ndarray] | None = None, in_place: bool = False
    ) -> None:
        self.folder = folder
        self.saved = dict(saved or {})
        self.in_place = in_place
        self.arrays: dict[str, np.ndarray] = {}

    def array(self, name: str, nbytes: int) -> np.ndarray:
        """An array of at least `nbytes`. Asking again for more grows it, and keeps its contents."""
        if name in self.arrays and self.arrays[name].nbytes >= nbytes:
            return self.arrays[name]
        start = self.saved.pop(name, None)
        if start is not None:
            nbytes = max(nbytes, start.nbytes)
        if self.folder is not None:
            array = _mapped(self.folder / name, nbytes)
        else:
            array = _zeros(nbytes)
            start = self.arrays.get(name, start)
        if start is not None:
            array[: start.nbytes] = start
        self.arrays[name] = array
        return array

    def payload(self, name: str, nbytes: int) -> np.ndarray:
        """As `array`, for contents that sampling never changes."""
        return self.saved[name] if self.in_place else self.array(name, nbytes)

    def exists(self, name: str) -> bool:
        """Whether another process has already made this array."""
        return self.folder is not None and (self.folder / name).exists()

    def discard(self, names: list[str]) -> None:
        for name in names:
            self.arrays.pop(name, None)
            if self.folder is not None:
                (self.folder / name).unlink(missing_ok=True)

    def require_room(self, nbytes: int, purpose: str) -> None:
        if self.in_place:
            return
        if self.folder is None:
            free, place = free_ram(), "of RAM"
            advice = (
                "Lower the capacity, or use Storage(once=...), Storage(compress=True) or Storage(path=...)."
            )
        else:
            free, place = shutil.disk_usage(self.folder).free, f"in {self.folder.parent}"
            advice = "Lower the capacity, or give Storage(path=...) a folder with more room."
        if nbytes > free:
            unit, name = (1e9, "GB") if nbytes >= 1e8 else (1e6, "MB")
            sizes = f"{nbytes / unit:,.1f} {name}, but {free / unit:,.1f} {name}"
            raise MemoryError(f"{purpose} needs {sizes} {place} is free. {advice}")

    def make_folder(self, parent: str | None) -> None:
        """Keeps the arrays in a new folder, which goes when this object does."""
        if parent is None and os.path.isdir("/dev/shm"):
            parent = "/dev/shm"
        elif parent is not None:
            os.makedirs(parent, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="rl-buffer-", dir=parent)).resolve()
        weakref.finalize(self, _remove, self.folder, os.getpid())


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has a copy of the finalizer.
        shutil.rmtree(folder, ignore_errors=True)


def _zeros(nbytes: int) -> np.ndarray:
    array = np.zeros(nbytes + _CACHE_LINE, np.uint8)
    start = -array.ctypes.data % _CACHE_LINE
    return array[start : start + nbytes]


def _mapped(path: Path, nbytes: int) -> np.ndarray:
    """The disk's room is taken now: where a mapped page finds none, the system kills the process."""
    with open(path, "ab") as file:
        if (size := file.tell()) < (nbytes := max(nbytes, 1)):
            try:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), size, nbytes - size)
                file.truncate(nbytes)
            except OSError as error:
                file.truncate(size)
                raise MemoryError(f"{path} cannot grow to {nbytes:,} bytes: {error.strerror}.") from error
    return np.memmap(path, np.uint8, "r+").view(np.ndarray)
