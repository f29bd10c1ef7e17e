"""The two mountain cars, with the dynamics, limits and start distribution of Gymnasium's.

The hidden state `physics` is float64 and the observation is float32.
"""

import torch
from torch import Tensor

from rl_specs import Bounded, Categorical, Composite, Spec

from ..columns import Columns
from ..specs import EnvSpecs
from ..tensor_env import TensorEnv

LEFT_WALL, RIGHT_WALL, MAX_SPEED, GRAVITY = -1.2, 0.6, 0.07, 0.0025


class _Valley(TensorEnv):
    """A car whose engine is too weak to climb the hill on the right without a run-up (Moore, 1990)."""

    def __init__(
        self,
        action: Spec,
        goal_velocity: float,
        max_steps: int | None,
        dtype: torch.dtype,
        num_envs: int,
        device: torch.device | str,
    ) -> None:
        seen = Bounded(torch.tensor([LEFT_WALL, -MAX_SPEED]), torch.tensor([RIGHT_WALL, MAX_SPEED]))
        specs = EnvSpecs(Composite(observation=seen), action)
        super().__init__(specs, num_envs=num_envs, device=device, max_steps=max_steps)
        self._goal_velocity, self._dtype = goal_velocity, dtype

    def initial(self, count: int) -> Columns:
        position = torch.empty(count, dtype=self._dtype, device=self.device)
        return _state_of(position.uniform_(-0.6, -0.4, generator=self.generator), torch.zeros_like(position))

    def _driven(self, state: Columns, push: Tensor, goal: float) -> Columns:
        """The next state and `terminated`."""
        position, velocity = state["physics"].unbind(1)
        velocity = (velocity + (push - GRAVITY * (3 * position).cos())).clamp(-MAX_SPEED, MAX_SPEED)
        position = (position + velocity).clamp(LEFT_WALL, RIGHT_WALL)
        velocity = torch.where(position == LEFT_WALL, velocity.clamp(min=0), velocity)
        arrived = (position >= goal) & (velocity >= self._goal_velocity)
        return {**_state_of(position, velocity), "terminated": arrived}


class MountainCar(_Valley):
    """Push left, coast or push right. Every step costs 1."""

    capturable = True

    def __init__(
        self,
        *,
        goal_velocity: float = 0.0,
        max_steps: int | None = 200,
        dtype: torch.dtype = torch.float64,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(Categorical(3), goal_velocity, max_steps, dtype, num_envs, device)
        self._pushes = torch.tensor([-0.001, 0.0, 0.001], dtype=dtype, device=self.device)

    def transition(self, state: Columns, action: Tensor) -> Columns:
        result = self._driven(state, self._pushes.index_select(0, action), goal=0.5)
        return {**result, "reward": torch.full_like(action, -1, dtype=torch.float32)}


class MountainCarContinuous(_Valley):
    """The goal pays 100. An action costs a tenth of its square, also beyond the limit of the engine."""

    capturable = True

    def __init__(
        self,
        *,
        goal_velocity: float = 0.0,
        max_steps: int | None = 999,
        dtype: torch.dtype = torch.float64,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(Bounded(-1.0, 1.0, (1,)), goal_velocity, max_steps, dtype, num_envs, device)

    def transition(self, state: Columns, action: Tensor) -> Columns:
        throttle = action[:, 0].to(self._dtype)
        result = self._driven(state, 0.0015 * throttle.clamp(-1, 1), goal=0.45)
        return {**result, "reward": (100 * result["terminated"].float() - 0.1 * throttle.square()).float()}


def _state_of(position: Tensor, velocity: Tensor) -> Columns:
    physics = torch.stack([position, velocity], 1)
    return {"physics": physics, "observation": physics.float()}
