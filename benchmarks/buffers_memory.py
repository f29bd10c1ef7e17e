"""Measures how much resident memory a full buffer takes. The Atari case needs 8 GB.

python benchmarks/buffers_memory.py [steps] [atari]
"""

import sys

import psutil
import torch
from buffers import filled, rollout
from tensordict import TensorDict

from rl_buffers import Prioritized, ReplayBuffer, Slices, Storage


def resident() -> int:
    return psutil.Process().memory_info().rss


def steps() -> None:
    data = rollout(10_000)
    row = sum(value[0].nbytes for value in data.values(True, True))
    filled(data, len(data)).sample(1)  # Pages in the code, which is not the buffer's memory.
    for rows in (1_000_000, 10_000_000):
        for name, options in (
            ("uniform", {}),
            ("slices", {"unit": Slices(16)}),
            ("prioritized", {"sampler": Prioritized()}),
        ):
            before = resident()
            buffer = filled(data, rows, **options)
            used = resident() - before
            share = used / (row * rows) - 1
            print(f"{len(buffer):>12,} rows, {name:<12}{used / 1e6:>8,.0f} MB, {share:.1%} over the payload")
            del buffer


def atari(rows: int = 1_000_000, episode: int = 200) -> None:
    frames = torch.randint(256, (episode + 1, 84, 84), dtype=torch.uint8)
    stacks = frames[(torch.arange(episode + 1)[:, None] + torch.arange(-3, 1)).clamp(min=0)]
    ends = torch.arange(episode) == episode - 1
    following = {"observation": stacks[1:], "reward": torch.zeros(episode), "terminated": ends, "done": ends}
    data = TensorDict({"observation": stacks[:-1], "action": ends.long(), "next": following}, [episode])
    before = resident()
    buffer = ReplayBuffer(rows, storage=Storage(once="observation", frames=4))
    for _ in range(rows // episode + 100):
        buffer.extend(data)
    used = resident() - before
    print(f"{len(buffer):,} steps of 4 x 84 x 84, in episodes of {episode}: {used / 1e9:.2f} GB")


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {"steps": steps, "atari": atari}
    for name in sys.argv[1:] or parts:
        parts[name]()
