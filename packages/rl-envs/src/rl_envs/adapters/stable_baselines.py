"""Stable-Baselines3's `VecEnv`, as a Gymnasium vector env that restarts within the same step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from .gymnasium_vector import GymnasiumVector


class StableBaselines(GymnasiumVector):
    def __init__(self, env: Any, **options: Any) -> None:
        self._vec_env = env
        super().__init__(_AsGymnasium(env), **options)
        self._stock = True  # Each of its envs can be reached.

    def _reset_by_mask(self, rows: np.ndarray) -> Any:
        raise ValueError(
            "A VecEnv restarts an env only at the end of its episode. Wrap a list of single envs."
        )

    def _in_each(self, rows: Sequence[int], name: str, /, *args: Any, **kwargs: Any) -> list:
        if not (args or kwargs) and not any(map(callable, values := self._vec_env.get_attr(name, rows))):
            return values
        return self._vec_env.env_method(name, *args, indices=rows, **kwargs)


class _AsGymnasium(VectorEnv):
    def __init__(self, env: Any) -> None:
        self._env, self.num_envs = env, env.num_envs
        self.metadata = {**env.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self.observation_space = batch_space(env.observation_space, env.num_envs)
        self.action_space = batch_space(env.action_space, env.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:  # It takes one number and counts up from it.
            self._env.seed(int(np.ravel(seed)[0]) % 2**31)
        return self._env.reset(), self._batched(self._env.unwrapped.reset_infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict]:
        observation, reward, done, infos = self._env.step(actions)
        truncated = done & [bool(info.get("TimeLimit.truncated")) for info in infos]
        infos = list(infos)
        for row in np.flatnonzero(done):
            last = dict(infos[row])
            ending = {"final_obs": last.pop("terminal_observation"), "final_info": last}
            infos[row] = self._env.unwrapped.reset_infos[row] | ending
        return observation, reward, done & ~truncated, truncated, self._batched(infos)

    def _batched(self, infos: Sequence[dict]) -> dict:
        batch: dict = {}
        for row, info in enumerate(infos):
            batch = self._add_info(batch, info, row)
        return batch

    def render(self) -> Any:
        return self._env.get_images()

    def close_extras(self, **options: Any) -> None:
        self._env.close()
