"""What the folders of a run and of a population have in common: a name, a lock and a config file."""

import itertools
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar, Self

from filelock import FileLock, Timeout

from ..errors import RunError, writing

_LOCK = ".lock"


class Folder:
    CONFIG: ClassVar[str]
    RESUME: ClassVar[str]
    """The command that goes on with it."""

    def __init__(self, path: Path) -> None:
        self.path, self.config = path, path / self.CONFIG

    @classmethod
    def create(cls, path: Path | None, name: str, config_text: str) -> Self:
        """Claims `path`, or the first free `runs/NAME-N`. A folder that holds anything is refused."""
        folder = cls(path or _claim(name))
        folder._require_unused()
        folder.path.mkdir(parents=True, exist_ok=True)
        with folder.locked():
            folder._require_unused()
            folder.write_config(config_text)
        return folder

    @property
    def resume_command(self) -> str:
        return f"{self.RESUME} {shlex.quote(str(self.path))}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second process from training in this folder."""
        try:
            held = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout:
            raise RunError(f"Another process is training in {self.path}.") from None
        with held:
            yield

    def write_config(self, text: str) -> None:
        replace(self.config, text, durable=True)

    def _require_unused(self) -> None:
        """What a kill leaves before there is a config does not count: that cannot be resumed."""
        path, left = self.path, (_LOCK, _partial(self.config).name)
        if path.exists() and (not path.is_dir() or any(each.name not in left for each in path.iterdir())):
            resume = f", or go on with `{self.resume_command}`" * self.config.is_file()
            raise RunError(f"{path} already exists. Choose another --out{resume}.")


def numbered(folder: Path, name: str) -> Iterator[Path]:
    """NAME-1, NAME-2 and so on."""
    return (folder / re.sub(r"[^\w.-]+", "-", f"{name}-{number}") for number in itertools.count(1))


def replace(path: Path, text: str, *, durable: bool = False) -> None:
    """Writes beside `path` and renames, so that a kill leaves the old text or the new."""
    with writing(path):
        with _partial(path).open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            file.write(text)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        _partial(path).replace(path)


def _claim(name: str) -> Path:
    """Making the folder is the test, so that commands which start together get different ones."""
    paths = numbered(Path("runs"), name)
    while True:
        with suppress(FileExistsError):
            (path := next(paths)).mkdir(parents=True)
            return path


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
