"""Steps that count, so that a test can tell from a batch where each row came from."""

import torch
from tensordict import TensorDict

from rl_buffers import ReplayBuffer


def steps(values, *, terminated=(), truncated=(), reward=1.0, **extra):
    """Observation v leads to v + 1. `terminated` and `truncated` list the values whose step ends so."""
    values = torch.as_tensor(list(values), dtype=torch.float32)
    ended, cut = (
        torch.isin(values, torch.tensor(ends, dtype=torch.float32)) for ends in (terminated, truncated)
    )
    following = {
        "observation": values + 1,
        "reward": torch.as_tensor(reward, dtype=torch.float32).expand(values.shape).clone(),
        "terminated": ended,
        "truncated": cut,
        "done": ended | cut,
    }
    return TensorDict({"observation": values, "next": following, **extra}, values.shape)


def holding(data, capacity=100, **options):
    buffer = ReplayBuffer(capacity, **{"seed": 0, **options})
    buffer.extend(data)
    return buffer


def seen(batch, key="observation"):
    """The distinct rows of a batch."""
    return {tuple(row) if isinstance(row, list) else row for row in batch[key].tolist()}


def assert_same(first, second):
    assert first.batch_size == second.batch_size
    assert set(first.keys(True, True)) == set(second.keys(True, True))
    for key, value in first.items(True, True):
        assert value.dtype == second[key].dtype, key
        assert torch.equal(value.cpu(), second[key].cpu()), key


def stacked_episode(length, frames=4, size=16):
    """Random pixels, stacked as an Atari env stacks them."""
    pixels = torch.randint(256, (length + 1, size, size), dtype=torch.uint8)
    stacks = pixels[(torch.arange(length + 1)[:, None] + torch.arange(1 - frames, 1)).clamp(min=0)]
    data = steps(range(length), terminated=[length - 1])
    return data.update({"observation": stacks[:-1], ("next", "observation"): stacks[1:]})
