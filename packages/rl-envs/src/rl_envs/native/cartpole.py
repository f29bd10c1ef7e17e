"""CartPole, with the dynamics, limits and start distribution of Gymnasium's.

As there, the hidden state `physics` is float64 and the observation is float32.
"""

import math
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_specs import Bounded, Categorical, Composite

from ..columns import Columns
from ..specs import EnvSpecs
from ..tensor_env import TensorEnv

GRAVITY, PUSH, TICK = 9.8, 10.0, 0.02
POLE_MASS, TOTAL_MASS, HALF_LENGTH = 0.1, 1.1, 0.5
TRACK_LIMIT, ANGLE_LIMIT = 2.4, math.radians(12)
_LEVER = POLE_MASS * HALF_LENGTH / TOTAL_MASS


def _advanced(library: ModuleType, physics: Any, push: Any) -> tuple[Any, Any]:
    """One Euler step of `physics` `[4, env]` in torch or NumPy, and whether it ends the episode."""
    _, speed, angle, spin = physics
    sin, cos = library.sin(angle), library.cos(angle)
    drive = push + _LEVER * spin * spin * sin
    leaning = _LEVER * cos
    spin_rate = (GRAVITY * sin - cos * drive) / (4 / 3 * HALF_LENGTH - leaning * cos)
    rates = library.concatenate([speed, drive - leaning * spin_rate, spin, spin_rate])
    physics = physics + TICK * rates.reshape(4, -1)
    return physics, (abs(physics[0]) > TRACK_LIMIT) | (abs(physics[2]) > ANGLE_LIMIT)


class CartPole(TensorEnv):
    """Balance a pole on a cart (Barto, Sutton and Anderson, 1983). `dtype` is that of the physics."""

    def __init__(
        self,
        *,
        max_steps: int | None = 500,
        dtype: torch.dtype = torch.float64,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        high = torch.tensor([2 * TRACK_LIMIT, math.inf, 2 * ANGLE_LIMIT, math.inf])
        specs = EnvSpecs(Composite(observation=Bounded(-high, high)), Categorical(2))
        super().__init__(specs, num_envs=num_envs, device=device, max_steps=max_steps)
        self._pushes = torch.tensor([-PUSH / TOTAL_MASS, PUSH / TOTAL_MASS], dtype=dtype, device=self.device)

    def initial(self, count: int) -> Columns:
        physics = self._first_physics(count)
        return {"physics": physics, "observation": physics.float()}

    def transition(self, state: Columns, action: Tensor) -> Columns:
        physics, fallen = _advanced(torch, state["physics"].T, self._pushes.index_select(0, action))
        observation = physics.T.float().contiguous()
        reward = observation.new_ones(len(observation))
        return {"physics": physics.T, "observation": observation, "reward": reward, "terminated": fallen}

    def _first_physics(self, count: int) -> Tensor:
        return self._pushes.new_empty(count, 4).uniform_(-0.05, 0.05, generator=self.generator)


class HostCartPole(CartPole):
    """CartPole stepped through NumPy, whose cost per call on a CPU is a fraction of torch's."""

    numpy = True

    @property
    def full_state(self) -> Columns:
        physics = torch.from_numpy(self._physics.T.copy())
        return {"physics": physics, "observation": physics.float()}

    @full_state.setter
    def full_state(self, state: Columns) -> None:
        self._physics = state["physics"].numpy().T.copy() if state else np.zeros((4, 0))

    def _reset(self, rows: Any) -> Columns:
        physics = self._first_physics(len(rows)).numpy()
        if len(rows) == self.num_envs:
            self._physics = physics.T.copy()
        else:
            self._physics[:, rows] = physics.T
        self._elapsed.numpy()[rows] = 0
        return {"observation": physics.astype(np.float32)}

    def _step(self, action: Any, rows: Any) -> Columns:
        if (action >> 1).any():
            raise ValueError(f"CartPole's actions are 0 and 1, not {action[action >> 1 != 0][0]}.")
        chosen = slice(None) if len(rows) == self.num_envs else rows
        physics, fallen = _advanced(np, self._physics[:, chosen], self._pushes.numpy().take(action))
        self._physics[:, chosen] = physics
        elapsed = self._elapsed.numpy()
        elapsed[chosen] += 1
        observation = np.empty((len(rows), 4), np.float32)
        observation.T[:] = physics
        return {
            "observation": observation,
            "reward": np.ones(len(rows), np.float32),
            "terminated": fallen,
            "truncated": elapsed[chosen] >= (self.max_steps or math.inf),
        }


def cartpole(*, device: torch.device | str = "cpu", **options: Any) -> CartPole:
    """The faster of the two for a device."""
    return (HostCartPole if torch.device(device).type == "cpu" else CartPole)(device=device, **options)
