"""Writing a picture, a video or an exported policy without ever leaving half of one."""

import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import RunError, writing

PICTURES = (".png", ".svg")


def file_kind(path: Path, suffixes: Collection[str]) -> str:
    """The path's suffix in lower case, which must be one of `suffixes`."""
    if path.is_dir() or path.suffix.lower() not in suffixes:
        raise RunError(f"Cannot write {path}: name a file that ends in {' or '.join(suffixes)}.")
    return path.suffix.lower()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An absolute path to write to, which becomes `path` unless the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path), tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        partial = Path(folder, path.stem + path.suffix.lower()).absolute()
        yield partial
        os.replace(partial, path)
