"""Times rl_buffers beside cpprb and TorchRL on one thread.

python benchmarks/buffers.py [steps] [slices] [growth]

The exit status is 1 if a prioritized sample and update is not 3.5 times as fast as cpprb's.
"""

import sys
import warnings

import numpy as np
import torch
from tensordict import TensorDict
from timing import compare

from rl_buffers import NStep, Prioritized, ReplayBuffer, Slices

ROWS, BATCH, EPISODE = 1_000_000, 256, 1000
PRIORITIZED_TARGET = 3.5
TIMING = {"seconds": 0.03, "rounds": 35}  # Short turns, as a shared host changes speed within a second.


def rollout(steps: int) -> TensorDict:
    ends = torch.arange(steps) % EPISODE == EPISODE - 1
    following = {
        "observation": torch.rand(steps, 17),
        "reward": torch.rand(steps),
        "terminated": torch.zeros_like(ends),
        "truncated": ends,
        "done": ends.clone(),
    }
    data = {"observation": torch.rand(steps, 17), "action": torch.rand(steps, 6), "next": following}
    return TensorDict(data, [steps])


def filled(data: TensorDict, rows: int = ROWS, **options) -> ReplayBuffer:
    buffer = ReplayBuffer(rows, seed=0, **options)
    for _ in range(rows // len(data)):
        buffer.extend(data)
    return buffer


def as_arrays(data: TensorDict) -> dict[str, np.ndarray]:
    return {key: value.numpy() for key, value in data.flatten_keys("_").items()}


def sample_and_update(buffer):
    priority = np.random.default_rng(0).random(BATCH, np.float32) + 0.01
    if isinstance(buffer, ReplayBuffer):
        tensor = torch.from_numpy(priority)
        return lambda: buffer.update_priority(buffer.sample(BATCH)["index"], tensor)
    return lambda: buffer.update_priorities(buffer.sample(BATCH, beta=0.4)["indexes"], priority)


def torchrl_buffer(data: TensorDict, **options):
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(ROWS), **options)
    buffer.extend(data.clone(recurse=False))
    return buffer


def steps(data: TensorDict) -> bool:
    import cpprb

    arrays = as_arrays(data)
    layout = {key: {"shape": value.shape[1:] or 1, "dtype": value.dtype} for key, value in arrays.items()}
    peer, peer_prioritized = cpprb.ReplayBuffer(ROWS, layout), cpprb.PrioritizedReplayBuffer(ROWS, layout)
    peer.add(**arrays)
    peer_prioritized.add(**arrays)
    ours, torchrl = filled(data), torchrl_buffer(data)
    n_step = filled(data, unit=NStep(3))
    compare(
        "uniform sample",
        {
            "rl_buffers": lambda: ours.sample(BATCH),
            "cpprb (gives NumPy arrays)": lambda: peer.sample(BATCH),
            "TorchRL": lambda: torchrl.sample(BATCH),
            "rl_buffers, 3-step returns": lambda: n_step.sample(BATCH),
        },
        **TIMING,
    )
    contenders = {"rl_buffers": filled(data, sampler=Prioritized()), "cpprb": peer_prioritized}
    cycles = {name: sample_and_update(buffer) for name, buffer in contenders.items()}
    seconds = compare("prioritized sample + update", cycles, **TIMING)

    step, one_by_one = data[0].clone(), data[:1].unsqueeze(0).clone()
    step_arrays, step_dict, torchrl_step = as_arrays(step), step.numpy(), step.clone()
    compare(
        "add one step",
        {
            "rl_buffers, TensorDict": lambda: ours.add(step),
            "rl_buffers, NumPy arrays": lambda: ours.add(step_dict),
            "rl_buffers, extend [1, 1]": lambda: ours.extend(one_by_one),
            "cpprb, NumPy arrays": lambda: peer.add(**step_arrays),
            "TorchRL": lambda: torchrl.add(torchrl_step),
        },
        **TIMING,
    )
    small = filled(data[:20_000], 20_000)
    compare("sample 64 of 20,000 rows", {"rl_buffers": lambda: small.sample(64)}, **TIMING)
    return seconds["cpprb"] >= PRIORITIZED_TARGET * seconds["rl_buffers"]


def slices(data: TensorDict) -> None:
    from torchrl.data import SliceSampler

    def peer(cache: bool):
        sampler = SliceSampler(slice_len=16, end_key=("next", "done"), cache_values=cache)
        return torchrl_buffer(data, sampler=sampler)

    ours, cached, uncached, written = filled(data, unit=Slices(16)), peer(True), peer(False), peer(True)
    step, torchrl_step = data[0].clone(), data[0].clone()
    compare(
        "16 slices of 16",
        {
            "rl_buffers": lambda: ours.sample(16),
            "rl_buffers, with an add each time": lambda: (ours.add(step), ours.sample(16)),
            "TorchRL, cached": lambda: cached.sample(256),
            "TorchRL, cached, with an add": lambda: (written.add(torchrl_step), written.sample(256)),
            "TorchRL": lambda: uncached.sample(256),
        },
        **TIMING,
    )


def growth(data: TensorDict) -> None:
    cases = {
        "uniform sample": ({}, lambda buffer: lambda: buffer.sample(BATCH)),
        "prioritized sample + update": ({"sampler": Prioritized()}, sample_and_update),
        "16 slices of 16": ({"unit": Slices(16)}, lambda buffer: lambda: buffer.sample(16)),
    }
    for title, (options, work) in cases.items():
        sizes = {f"{rows:,} rows": rows for rows in (ROWS, 10 * ROWS)}
        compare(title, {name: work(filled(data, rows, **options)) for name, rows in sizes.items()}, **TIMING)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    parts = {"steps": steps, "slices": slices, "growth": growth}
    sys.exit(False in [parts[name](rollout(ROWS)) for name in sys.argv[1:] or parts])
