"""Independent streams from one seed, and the stream of random actions."""

import math
import operator
from typing import Any

import numpy as np
import torch

from rl_specs import Spec

from .columns import (
    Columns,
    from_tensordict,
    leaves,
    map_leaves,
    to_array,
    to_device,
    to_tensor,
    to_tensordict,
)

SEED_LIMIT = 2**31  # Several simulators take a signed 32-bit seed.


def derive(*numbers: int) -> int:
    """A seed that is unrelated to that of any other list of numbers."""
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0]) % SEED_LIMIT


def env_seeds(seed: int, count: int) -> list[int]:
    """One seed per env. The first is `seed` itself, so that env 0 can be compared with the bare simulator.

    The others are hashed: with `seed + row`, runs with neighbouring seeds would share all streams but one.
    """
    if operator.index(seed) < 0:
        raise ValueError(f"A seed must not be negative, but got {seed}.")
    hashed = np.random.SeedSequence(seed).generate_state(count) % SEED_LIMIT
    return [int(seed if seed < SEED_LIMIT else hashed[0]), *hashed[1:].tolist()]


def restore(generator: torch.Generator, state: torch.Tensor) -> None:
    """A state from another kind of device does not fit, and serves as a seed."""
    if len(state) == len(generator.get_state()):
        generator.set_state(state.cpu())
    else:
        generator.manual_seed(derive(*state.tolist()))


class RandomActions:
    """Uniform actions, drawn in blocks of a fixed size so that rollout lengths do not change the stream."""

    def __init__(self, spec: Spec, num_envs: int, seed: int, *, numpy: bool) -> None:
        self._spec, self._num_envs, self._numpy = spec, num_envs, numpy
        self._generator = torch.Generator(spec.device).manual_seed(seed)
        size = num_envs * sum(math.prod(leaf.shape) for _, leaf in leaves(spec))
        self._length = max(1, min(256, 2**15 // max(size, 1)))
        self._block: Any = None
        self._used = self._length

    def sample(self, mask: Any) -> Any:
        """One action per env, legal under `mask` if there is one."""
        if mask is not None:
            mask = to_tensordict(mask, (self._num_envs,)) if type(mask) is dict else to_tensor(mask)
            return from_tensordict(self._spec.rand((self._num_envs,), generator=self._generator, mask=mask))
        if self._used == self._length:
            block = self._spec.rand((self._length, self._num_envs), generator=self._generator)
            self._keep(from_tensordict(block), used=0)
        block, time = self._block, self._used
        self._used += 1
        return map_leaves(lambda leaf: leaf[time], block) if type(block) is dict else block[time]

    def _keep(self, block: Any, used: int) -> None:
        self._block = map_leaves(to_array, block) if self._numpy else block
        self._used = used

    def state_dict(self) -> Columns:
        block = None if self._used == self._length else map_leaves(to_tensor, self._block)
        return {"generator": self._generator.get_state(), "block": block, "used": self._used}

    def load_state_dict(self, state: Columns) -> None:
        restore(self._generator, state["generator"])
        self._used = self._length
        if state["block"] is not None:
            self._keep(to_device(state["block"], self._spec.device), state["used"])
