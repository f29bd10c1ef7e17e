"""Pendulum, with the dynamics, limits and start distribution of Gymnasium's.

As there, the hidden state `physics` is float64 and the observation is float32.
"""

import math

import torch
from torch import Tensor

from rl_specs import Bounded, Composite

from ..columns import Columns
from ..specs import EnvSpecs
from ..tensor_env import TensorEnv


class Pendulum(TensorEnv):
    """Swing a pendulum up with a weak motor. Rewards and observations are differentiable in the actions."""

    capturable = True

    MAX_SPIN, MAX_TORQUE, TICK = 8.0, 2.0, 0.05

    def __init__(
        self,
        *,
        g: float = 10.0,
        max_steps: int | None = 200,
        dtype: torch.dtype = torch.float64,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        high = torch.tensor([1.0, 1.0, self.MAX_SPIN])
        action = Bounded(-self.MAX_TORQUE, self.MAX_TORQUE, (1,))
        specs = EnvSpecs(Composite(observation=Bounded(-high, high)), action)
        super().__init__(specs, num_envs=num_envs, device=device, max_steps=max_steps)
        self._gravity = g
        self._start_range = torch.tensor([math.pi, 1.0], dtype=dtype, device=self.device)

    def initial(self, count: int) -> Columns:
        drawn = self._start_range.new_empty(count, 2).uniform_(-1, 1, generator=self.generator)
        return self._state_of(*(drawn * self._start_range).unbind(1))

    def transition(self, state: Columns, action: Tensor) -> Columns:
        angle, spin = state["physics"].unbind(1)
        torque = action[:, 0].clamp(-self.MAX_TORQUE, self.MAX_TORQUE)
        off_top = (angle + math.pi) % math.tau - math.pi
        cost = off_top.square() + 0.1 * spin.square() + 0.001 * torque.square()
        spin = spin + (1.5 * self._gravity * angle.sin() + 3 * torque) * self.TICK
        spin = spin.clamp(-self.MAX_SPIN, self.MAX_SPIN)
        outcome = {"reward": -cost.float(), "terminated": torch.zeros_like(cost, dtype=torch.bool)}
        return {**self._state_of(angle + spin * self.TICK, spin), **outcome}

    def _state_of(self, angle: Tensor, spin: Tensor) -> Columns:
        observation = torch.stack([angle.cos(), angle.sin(), spin], 1).float()
        return {"physics": torch.stack([angle, spin], 1), "observation": observation}
