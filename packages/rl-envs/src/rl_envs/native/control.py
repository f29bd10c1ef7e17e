"""CartPole and Pendulum, with the dynamics, limits and start distributions of Gymnasium's.

As there, the hidden state `physics` is float64 and the observation is float32.
"""

import math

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
        # Constants are tensors because torch spends longer wrapping a Python number than on the arithmetic.
        self._pushes = torch.tensor([-PUSH / TOTAL_MASS, PUSH / TOTAL_MASS], dtype=dtype, device=self.device)
        constants = self._pushes.new_tensor([4 / 3 * HALF_LENGTH / GRAVITY, TRACK_LIMIT, ANGLE_LIMIT])
        self._inertia, self._track_limit, self._angle_limit = constants

    def initial(self, count: int) -> Columns:
        physics = self._pushes.new_empty(count, 4).uniform_(-0.05, 0.05, generator=self.generator)
        return {"physics": physics, "observation": physics.float()}

    def transition(self, state: Columns, action: Tensor) -> Columns:
        _, speed, angle, spin = state["physics"].unbind(1)
        sin, cos = angle.sin(), angle.cos()
        drive = torch.addcmul(self._pushes.index_select(0, action), spin * spin, sin, value=_LEVER)
        torque = torch.addcmul(sin, cos, drive, value=-1 / GRAVITY)
        spin_rate = torque / torch.addcmul(self._inertia, cos, cos, value=-_LEVER / GRAVITY)
        speed_rate = torch.addcmul(drive, spin_rate, cos, value=-_LEVER)
        physics = state["physics"].add(torch.stack([speed, speed_rate, spin, spin_rate], 1), alpha=TICK)
        distance, _, tilt, _ = physics.abs().unbind(1)
        observation = physics.float()
        return {
            "physics": physics,
            "observation": observation,
            "reward": observation.new_ones(len(physics)),
            "terminated": (distance > self._track_limit) | (tilt > self._angle_limit),
        }


class Pendulum(TensorEnv):
    """Swing a pendulum up with a weak motor. Rewards and observations are differentiable in the actions."""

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
