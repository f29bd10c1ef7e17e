"""The file format of a save: named arrays of bytes and a JSON description, in one file.

    magic, version | arrays, each aligned for mapping | JSON | length and CRC-32 of the JSON, magic

A file is written under another name and then renamed, so a path holds a whole save or the one before it.
"""

import errno
import glob
import json
import os
import struct
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import psutil

from .encoding import decode, encode
from .fields import as_array

PathLike = str | os.PathLike[str]

VERSION = 1
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The errors of a write that does not fit. They come without the file's name."""
_MAGIC = b"RLBUFFER"
_HEAD, _TAIL = struct.Struct("<8sQ"), struct.Struct("<QI8s")
_ALIGNMENT, _CHUNK = 64, 1 << 26


def resolve(path: PathLike) -> Path:
    """A folder stands for one file in it."""
    return Path(path, "buffer.rlb") if os.path.isdir(path) else Path(path)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` if all goes well."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        writer = draft.name[len(path.name) + 2 :].partition("-")[0]
        if writer.isdecimal() and not psutil.pid_exists(int(writer)):  # It was killed while it wrote.
            draft.unlink(missing_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
        with open(draft, "r+b") as file:
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write(path: PathLike, kind: str, description: dict[str, Any], arrays: dict[str, Any]) -> None:
    with replacing(resolve(path)) as draft, open(draft, "wb") as file:
        file.write(_HEAD.pack(_MAGIC, VERSION))
        places = {name: _write_array(file, array) for name, array in arrays.items()}
        text = json.dumps({"kind": kind, "description": description, "arrays": places}).encode()
        file.write(text + _TAIL.pack(len(text), zlib.crc32(text), _MAGIC))


def write_value(path: PathLike, kind: str, value: Any) -> None:
    """Saves anything that `encode` takes."""
    write(path, kind, {}, {"value": np.frombuffer(encode(value), np.uint8)})


def read_value(path: PathLike, kind: str) -> Any:
    return decode(read(path, kind)[1]["value"].tobytes())


def _write_array(file: BinaryIO, array: Any) -> tuple[int, int, int]:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset, checksum = file.tell(), 0
    for start in range(0, len(array), _CHUNK):
        chunk = as_array(array[start : start + _CHUNK]).data
        checksum = zlib.crc32(chunk, checksum)
        file.write(chunk)
    return offset, len(array), checksum


def read(path: PathLike, kind: str, verify: bool = True) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The description, and the arrays as read-only maps of the file."""
    path = resolve(path)
    with open(path, "rb") as file:
        head = file.read(_HEAD.size)
        if not _MAGIC.startswith(head[: len(_MAGIC)]):
            raise ValueError(f"{path} is not a save of rl_buffers, or its start is corrupt.")
        if len(head) == _HEAD.size and (version := _HEAD.unpack(head)[1]) != VERSION:
            advice = "is newer: upgrade rl-buffers" if version > VERSION else "is corrupt"
            raise ValueError(
                f"{path} has format version {version}, but this reads {VERSION}. The save {advice}."
            )
        if os.fstat(file.fileno()).st_size < _HEAD.size + _TAIL.size:
            raise ValueError(f"{path} is truncated: it is too short to be a save.")
        data = np.memmap(file, np.uint8, "r").view(np.ndarray)
    length, checksum, magic = _TAIL.unpack(data[-_TAIL.size :].tobytes())
    if magic != _MAGIC:
        raise ValueError(f"{path} is truncated or corrupt: its end is missing.")
    text = data[: -_TAIL.size][-length:].data
    if len(text) != length or zlib.crc32(text) != checksum:
        raise ValueError(f"{path} is corrupt: its description fails its checksum.")
    saved = json.loads(bytes(text))
    if saved["kind"] != kind:
        raise ValueError(f"{path} holds a {saved['kind']}, not a {kind}.")
    arrays = {}
    for name, (offset, size, checksum) in saved["arrays"].items():
        arrays[name] = data[offset : offset + size]
        if len(arrays[name]) != size or (verify and zlib.crc32(arrays[name].data) != checksum):
            raise ValueError(f"{path} is corrupt: its array {name!r} fails its checksum.")
    return saved["description"], arrays
