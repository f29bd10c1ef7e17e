"""The reward of a goal-conditioned env under other goals than its own, for hindsight relabelling."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_specs import Composite

from ..errors import RunError
from .task import Task


class Goals:
    """Follows Gymnasium-Robotics: `compute_reward(achieved, desired, info)` takes batches of NumPy arrays.

    An env that ends at its goal also has `compute_terminated`. No `info` is replayed: each one is empty.
    """

    def __init__(self, task: Task) -> None:
        spec = task.observation_spec
        if not (isinstance(spec, Composite) and {"achieved_goal", "desired_goal"} <= set(spec)):
            raise RunError(f"hindsight needs achieved_goal and desired_goal in {task.name}'s observations.")
        self._env = task.maker(1)()
        example = spec["desired_goal"].zero((2,))
        try:
            self.reward(example, example)
        except (AttributeError, NotImplementedError) as error:
            raise RunError(f"hindsight needs {task.name} to have compute_reward: {error}") from None
        self.terminated: Any = self._terminated
        try:
            self._terminated(example, example)
        except (AttributeError, NotImplementedError):
            self.terminated = None

    def reward(self, achieved: Tensor, desired: Tensor) -> Tensor:
        return self._call("compute_reward", achieved, desired)

    def _terminated(self, achieved: Tensor, desired: Tensor) -> Tensor:
        # Envs that never end at their goal answer with one False for the whole batch.
        return self._call("compute_terminated", achieved, desired).expand(len(achieved))

    def _call(self, name: str, achieved: Tensor, desired: Tensor) -> Tensor:
        infos = np.full(len(achieved), {})
        (result,) = self._env.call(name, achieved.numpy(force=True), desired.numpy(force=True), infos)
        return torch.as_tensor(result)
