"""The cache folder, and downloads into it."""

import hashlib
import os
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock

from .steps import DatasetError


def cache_folder() -> Path:
    folder = Path(os.environ.get("RL_DATASETS_CACHE") or "~/.cache/rl-datasets").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def download(url: str) -> Path:
    """The local copy of a file, or of a folder if `url` ends in a slash. It is fetched once, by fsspec."""
    import fsspec

    name = Path(urlsplit(url).path).name or "download"
    target = cache_folder() / f"download-{digest(url)}" / name
    target.parent.mkdir(exist_ok=True)
    with FileLock(target.parent / ".lock"), tempfile.TemporaryDirectory(dir=target.parent) as folder:
        if not target.exists():
            system, path = fsspec.url_to_fs(url)
            draft, bar = (
                os.path.join(folder, name),
                fsspec.callbacks.TqdmCallback({"desc": name, "disable": None}),
            )
            try:
                if url.endswith("/"):
                    system.get(path, draft, recursive=True, callback=bar)
                else:
                    system.get_file(path, draft, callback=bar)
                os.replace(draft, target)
            except Exception as error:  # Each file system has errors of its own.
                raise DatasetError(f"Cannot download {url}: {type(error).__name__}: {error}") from error
    return target
