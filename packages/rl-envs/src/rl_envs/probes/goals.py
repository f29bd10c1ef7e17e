"""Goal tasks whose reward is too sparse to learn from without hindsight relabelling."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_specs import Bounded, Categorical, Composite, Spec

from ..columns import Columns
from ..specs import EnvSpecs
from ..tensor_env import TensorEnv


class GoalProbe(TensorEnv):
    """Each step costs 1, except the one that reaches the goal and ends the episode.

    The observation and the two `compute_` methods follow Gymnasium-Robotics' GoalEnv.
    """

    def __init__(
        self,
        place: Spec,
        action: Spec,
        radius: float,
        max_steps: int,
        num_envs: int,
        device: torch.device | str,
    ) -> None:
        observation = Composite(observation=place, achieved_goal=place, desired_goal=place)
        specs = EnvSpecs(Composite(observation=observation), action)
        super().__init__(specs, num_envs=num_envs, device=device, max_steps=max_steps)
        self._radius = radius

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        """Whether each goal is reached. Takes tensors or NumPy arrays with any batch dimensions."""
        return ((achieved_goal - desired_goal) ** 2).sum(-1) < self._radius**2

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any = None) -> Any:
        """0 where the goal is reached, else -1."""
        return self.compute_terminated(achieved_goal, desired_goal, info) * 1.0 - 1.0

    def expert(self, state: TensorDictBase) -> TensorDictBase:
        """A policy that takes a shortest way to the goal."""
        observation = state["observation"]
        return state.set("action", self._towards(observation["desired_goal"] - observation["achieved_goal"]))

    def transition(self, state: Columns, action: Tensor) -> Columns:
        place = self._moved(state["observation"]["observation"], action)
        goal = state["observation"]["desired_goal"]
        reached = self.compute_terminated(place, goal)
        return {**self._state_of(place, goal), "reward": reached.float() - 1, "terminated": reached}

    def _state_of(self, place: Tensor, goal: Tensor) -> Columns:
        return {"observation": {"observation": place, "achieved_goal": place.clone(), "desired_goal": goal}}

    def _moved(self, place: Tensor, action: Tensor) -> Tensor:
        raise NotImplementedError

    def _towards(self, gap: Tensor) -> Tensor:
        raise NotImplementedError


class BitFlip(GoalProbe):
    """Flip one bit a step until all match the goal, in at most `bits` steps (Andrychowicz et al., 2017)."""

    def __init__(self, *, bits: int = 10, num_envs: int = 1, device: torch.device | str = "cpu") -> None:
        super().__init__(Bounded(-1.0, 1.0, (bits,)), Categorical(bits), 1.0, bits, num_envs, device)
        self._flips = 1 - 2 * torch.eye(bits, device=self.device)

    def initial(self, count: int) -> Columns:
        shape = (2, count, len(self._flips))
        place, goal = torch.randint(2, shape, generator=self.generator, device=self.device) * 2.0 - 1
        solved = self.compute_terminated(place, goal)
        return self._state_of(place, torch.where(solved[:, None], -goal, goal))

    def _moved(self, place: Tensor, action: Tensor) -> Tensor:
        return place * self._flips.index_select(0, action)

    def _towards(self, gap: Tensor) -> Tensor:
        return gap.abs().argmax(-1)


class PointReach(GoalProbe):
    """Move a point in a cube to within 0.2 of the goal, by up to 0.25 a step along each axis, in 12 steps."""

    SPEED = 0.25

    def __init__(self, *, dims: int = 4, num_envs: int = 1, device: torch.device | str = "cpu") -> None:
        if dims < 1:
            raise ValueError(f"dims must be at least 1, but is {dims}.")
        cube = Bounded(-1.0, 1.0, (dims,))
        super().__init__(cube, cube, 0.2, 12, num_envs, device)

    def initial(self, count: int) -> Columns:
        place, goal = self.simulator_specs.action.rand((2, count), generator=self.generator)
        return self._state_of(place, goal)

    def _moved(self, place: Tensor, action: Tensor) -> Tensor:
        return (place + self.SPEED * action.clamp(-1, 1)).clamp(-1, 1).float()

    def _towards(self, gap: Tensor) -> Tensor:
        return (gap / self.SPEED).clamp(-1, 1)
