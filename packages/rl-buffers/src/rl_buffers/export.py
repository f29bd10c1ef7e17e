"""A buffer's steps, episode by episode, for other tools."""

import json
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from .archive import PathLike, replacing
from .buffer import ReplayBuffer
from .columns import length_key
from .extras import require
from .fields import Key, as_numbers, show
from .leaves import flatten

_CHUNK_BYTES = 1 << 26


def flat_episodes(buffer: ReplayBuffer, key: str = "episode") -> TensorDict:
    """The steps of `buffer` as one TensorDict [step], episode after episode, numbered from 0 at `key`."""
    index, lengths = _episodes(buffer)
    steps = buffer.get(index)
    if key in steps:
        raise ValueError(f"The steps have their own {key!r}. Give another key for the episodes' numbers.")
    return steps.set(key, torch.repeat_interleave(lengths))


def _episodes(buffer: ReplayBuffer) -> tuple[Tensor, Tensor]:
    episodes = buffer.episode_ids()
    index = torch.cat([torch.empty(0, dtype=torch.int64), *episodes])
    return index, torch.tensor([len(ids) for ids in episodes], dtype=torch.int64)


def export_hdf5(buffer: ReplayBuffer, path: PathLike) -> None:
    """Writes the steps of `buffer` to the HDF5 file `path`.

    They go to the group "steps" in the order of `flat_episodes`, beside "episode_lengths".
    Ragged entries are written end to end, beside their lengths. Non-tensor entries become JSON strings, and
    dtypes that NumPy lacks become float32. The steps pass through RAM a part at a time.
    """
    h5py = require("h5py", "export_hdf5")
    index, lengths = _episodes(buffer)
    ragged = buffer._contents.keys("ragged")
    with replacing(path) as draft, h5py.File(draft, "w") as file:
        file.attrs["format"], file.attrs["version"] = "rl_buffers episodes", 1
        file["episode_lengths"] = lengths.numpy()
        steps, start, count = file.create_group("steps"), 0, 16
        while start < len(index):
            leaves = flatten(buffer.get(index[start : start + count]))[0]
            arrays = {key: _as_column(key, leaves, key in ragged, h5py) for key in leaves}
            for key, array in arrays.items():
                _append(steps, "/".join(key), array)
            start += count
            count = min(8 * count, 1 + count * _CHUNK_BYTES // sum(array.nbytes for array in arrays.values()))


def _as_column(key: Key, leaves: dict[Key, Any], ragged: bool, h5py: Any) -> np.ndarray:
    value = leaves[key]
    if isinstance(value, np.ndarray):
        try:
            return np.array([json.dumps(item) for item in value], h5py.string_dtype())
        except TypeError as error:
            raise TypeError(f"{show(key)} cannot be exported as JSON: {error}.") from None
    array = as_numbers(value)
    return (
        array[np.arange(array.shape[1]) < as_numbers(leaves[length_key(key)])[:, None]] if ragged else array
    )


def _append(group: Any, name: str, array: np.ndarray) -> None:
    if name not in group:
        group.create_dataset(name, (0, *array.shape[1:]), array.dtype, maxshape=(None,) * array.ndim)
    if len(array):
        group[name].resize(len(group[name]) + len(array), axis=0)
        group[name][-len(array) :] = array
