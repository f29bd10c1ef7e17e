"""This package's own format: a saved buffer. Any episodes can be streamed into one."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..buffer import ReplayBuffer
from ..encoding import decode, encode
from ..fields import DONE, REWARD, Key, as_numbers, show
from ..leaves import flatten
from ..storage import Storage
from .steps import IS_INIT, Columns, DatasetError, complete

PLAIN: dict[str, Any] = {"sampler": None, "unit": None, "hindsight": None, "on_write": (), "on_sample": ()}
"""Options that undo how a saved buffer was sampled."""
_REQUIRED = ("observation", "action")
_STAMPS = (DONE, IS_INIT, ("index",), ("env_id",))
_WORTH_SHARING = 1024  # Bytes of an observation.


def read_saved(path: Path) -> Iterator[Columns]:
    buffer = ReplayBuffer.load(path, read_only=True, **PLAIN)
    for number, ids in enumerate(buffer.episode_ids()):
        yield from_steps(f"{path}, episode {number}", buffer.get(ids))


def from_steps(where: str, steps: Any) -> Columns:
    """Takes a TensorDict or nested dict `[step]` of whole episodes, with the library's keys."""
    leaves, shape = flatten(steps)
    if shape is not None and len(shape) != 1:
        raise DatasetError(f"{where} has batch shape {list(shape)}, but an episode is [time].")
    return complete(where, {key: as_numbers(value) for key, value in leaves.items() if key not in _STAMPS})


def write_saved(path: Path, chunks: Iterable[Columns], *, compress: bool = False) -> None:
    """A buffer needs its capacity and dtypes up front, so the episodes first wait in files beside `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        waiting: list[Any] = []
        count = 0
        dtypes: dict[Key, np.dtype] = {}
        for chunk in chunks:
            if not waiting:
                dtypes = {key: values.dtype for key, values in chunk.items()}
                large = sum(values[0].nbytes for key, values in chunk.items() if key[0] == "observation")
            dtypes = {key: _common(dtype, chunk[key].dtype) for key, dtype in dtypes.items() if key in chunk}
            waiting.append(Path(folder, str(len(waiting))))
            waiting[-1].write_bytes(encode(chunk))
            count += len(chunk[DONE])
        once = "observation" if large >= _WORTH_SHARING else ()
        buffer = ReplayBuffer(count, storage=Storage(path=folder, once=once, compress=compress), seed=0)
        for file in tqdm(waiting, "Storing", disable=None, delay=1):
            chunk = decode(file.read_bytes())
            buffer.extend({key: chunk[key].astype(dtype, copy=False) for key, dtype in dtypes.items()})
            file.unlink()
        buffer.save(path)


def _common(first: np.dtype, second: np.dtype) -> np.dtype:
    both = np.result_type(first, second)
    return np.dtype(np.float32) if both == np.float64 and np.float64 not in (first, second) else both


def alike(placed: Iterable[tuple[str, Columns]]) -> Iterator[Columns]:
    """The chunks that hold any step. All must agree on the observation and the action.

    Another entry is kept only for as long as every chunk has it, in one shape.
    """
    shapes: dict[Key, tuple[int, ...]] = {}
    first = where = None
    for where, chunk in placed:
        if not len(chunk[REWARD]):
            continue
        found = {key: values.shape[1:] for key, values in chunk.items()}
        first, shapes = first or where, shapes or found
        for key in sorted(shapes.keys() | found.keys()):
            if key[0] in _REQUIRED and shapes.get(key) != found.get(key):
                here, there = (list(each[key]) if key in each else "none" for each in (found, shapes))
                raise DatasetError(
                    f"{where} has {show(key)} of shape {here}, but {first} began with {there}."
                )
        shapes = {key: shape for key, shape in shapes.items() if found.get(key) == shape}
        yield {key: chunk[key] for key in shapes}
    if first is None:
        raise DatasetError(f"{where or 'The dataset'} holds no steps.")
