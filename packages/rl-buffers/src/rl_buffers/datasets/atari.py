"""The DQN Replay Dataset: a `replay_logs` folder of Dopamine's buffers, each one a set of gzipped arrays."""

import gzip
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from ..fields import REWARD, TERMINATED, TRUNCATED
from .steps import ACTION, OBSERVATION, Columns, DatasetError, complete, require_rows

SHARDS = "$store$_action_ckpt.*.gz"
_PADDING = 3  # Blank rows before each episode, for stacks of four.


def read_atari(
    path: Path, *, shards: Sequence[int] | None = None, max_steps: int = 27_000
) -> Iterator[Columns]:
    """Dopamine stores its limit of `max_steps` as a termination. Episodes of that length are time-outs."""
    present = sorted(int(file.name.split(".")[1]) for file in path.glob(SHARDS))
    for shard in present if shards is None else shards:
        if shard not in present:
            raise DatasetError(f"{path} has no shard {shard}, only {present}.")
        yield from _shard(path, shard, max_steps)


def _shard(folder: Path, shard: int, max_steps: int) -> Iterator[Columns]:
    def small(name: str) -> np.ndarray:
        with gzip.open(folder / f"{name}_ckpt.{shard}.gz") as file:
            return np.load(file, allow_pickle=False)

    where = f"{folder}, shard {shard}"
    action, reward, terminal = (small(f"$store$_{name}") for name in ("action", "reward", "terminal"))
    with gzip.open(folder / f"$store$_observation_ckpt.{shard}.gz") as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        arrays = {
            "observation": np.empty((shape[0], 0)),
            "action": action,
            "reward": reward,
            "terminal": terminal,
        }
        capacity = require_rows(where, arrays)
        # Rows past the cursor are left over from the shard before.
        written = int(small("add_count")) % capacity or capacity
        for start, stop in pairwise(sorted({0, *(np.flatnonzero(terminal[:written]) + 1), written})):
            data = file.read((stop - start) * math.prod(shape[1:]) * dtype.itemsize)
            frames = np.frombuffer(data, dtype).reshape(stop - start, *shape[1:])
            blank = int(np.cumprod([not frame.any() for frame in frames[:_PADDING]]).sum())
            rows = slice(start + blank, stop)
            ended = terminal[rows] * (stop - rows.start != max_steps)
            steps = {OBSERVATION: frames[blank:], ACTION: action[rows], REWARD: reward[rows]}
            yield complete(where, steps | {TERMINATED: ended, TRUNCATED: np.zeros_like(ended)}, rows.start)
