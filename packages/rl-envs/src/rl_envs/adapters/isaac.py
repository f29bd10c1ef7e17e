"""Isaac Lab and Isaac Gym: batches of tensors that stay on their device and live in reused buffers."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rl_specs import Bounded, Composite, Spec, Unbounded

from ..columns import Columns, from_tensordict, map_leaves, take
from ..env import invoke
from ..specs import EnvSpecs
from .info import row_of
from .lockstep import LockstepEnv
from .spaces import modern, spec_of


def _specs_like(observation: Any) -> Spec:
    """Read from the data: Isaac's spaces may declare float32 for images, or omit the critic's entry."""
    specs = map_leaves(lambda leaf: Unbounded(leaf.shape[1:], leaf.dtype), observation)
    return Composite(specs) if type(specs) is dict else specs


def _copy(observation: Any) -> Any:
    return map_leaves(Tensor.clone, from_tensordict(observation))


class IsaacLab(LockstepEnv):
    """Isaac Lab resets within the step. From version 3, `cfg.compute_final_obs` keeps the final observation.

    `action_limit` gives actions without bounds that bound on both sides, as SAC and TD3 need.
    """

    def __init__(self, env: Any, *, action_limit: float | None = None) -> None:
        base = env.unwrapped
        self._latest = _copy(env.reset()[0])
        self._extras: Mapping = {}
        actions = spec_of(base.single_action_space)
        if action_limit is not None:
            if not isinstance(actions, Unbounded):
                raise ValueError(f"action_limit is for real actions without bounds, but these are {actions}.")
            actions = Bounded(-action_limit, action_limit, actions.shape)
        specs = EnvSpecs(Composite(observation=_specs_like(self._latest)), actions)
        super().__init__(env, specs, num_envs=base.num_envs, device=base.device)
        self._ends_in_time = getattr(base.cfg, "is_finite_horizon", False)
        self._warned = False

    def _reset_rows(self, rows: Tensor, seeds: list[int] | None) -> Columns:
        base = self.simulator.unwrapped
        if len(rows) == self.num_envs:
            observation, _ = self.simulator.reset(seed=seeds and seeds[0])
            if not self.training:  # Some tasks start each clock at random, to spread the resets.
                base.episode_length_buf.zero_()
        elif "env_ids" in inspect.signature(base.reset).parameters:
            observation, _ = base.reset(env_ids=rows)
        else:
            raise self._cannot_reset_rows()
        self._latest = _copy(observation)
        return {"observation": take(self._latest, rows)}

    def _step_all(self, action: Any) -> tuple[Columns, Columns]:
        # A Discrete action has a dimension of its own there.
        action = map_leaves(lambda leaf: (leaf if leaf.ndim > 1 else leaf[:, None]).clone(), action)
        observation, reward, terminated, truncated, extras = self.simulator.step(action)
        self._extras, final = extras, from_tensordict(extras.get("final_obs", self._latest))
        self._latest, done = _copy(observation), terminated | truncated
        if self._ends_in_time:
            terminated, truncated = done, torch.zeros_like(done)
        if not (self._warned or "final_obs" in extras) and done.any():
            self._warned = True
            warnings.warn(
                "Isaac Lab gave no final observation, so each episode's last step repeats the one before. "
                "From version 3 it gives them with cfg.compute_final_obs = True.",
                stacklevel=2,
            )

        def successor(after: Tensor, last: Tensor) -> Tensor:
            return torch.where(done.view(-1, *[1] * (after.ndim - 1)), last, after)

        data = _copy({"reward": reward.float(), "terminated": terminated, "truncated": truncated})
        return {"observation": map_leaves(successor, self._latest, final), **data}, {
            "observation": self._latest
        }

    def _call(self, name: str, args: tuple, kwargs: dict, rows: list[int]) -> list:
        return [invoke(getattr(self.simulator.unwrapped, name), args, kwargs)] * len(rows)

    def _infos(self, rows: list[int]) -> list[Mapping]:
        return [row_of(self._extras, row, self.num_envs) for row in rows]

    def _render(self, rows: list[int]) -> list:
        return [self.simulator.render()] * len(rows)


class IsaacGym(LockstepEnv):
    """A `VecTask` of IsaacGymEnvs. It would reset an ended env in the middle of the next step.

    That is forestalled with `reset_done`, after which the task's `compute_observations` gives first states.
    """

    def __init__(self, task: Any) -> None:
        specs = EnvSpecs(Composite(observation=_specs_like(task.reset())), spec_of(modern(task.action_space)))
        super().__init__(task, specs, num_envs=task.num_envs, device=task.rl_device)

    def _reset_rows(self, rows: Tensor, seeds: list[int] | None) -> Columns:
        task = self.simulator
        task.reset_buf.zero_()
        task.reset_buf[rows.to(task.reset_buf.device)] = 1
        task.reset_done()
        task.compute_observations()
        # In spite of its name, `reset` only returns the clipped observation buffers.
        return {"observation": take(task.reset(), rows)}

    def _step_all(self, action: Tensor) -> tuple[Columns, None]:
        observation, reward, ended, extras = self.simulator.step(action)
        truncated = extras["time_outs"].bool().clone()
        flags = {"terminated": ended.bool() & ~truncated, "truncated": truncated}
        return {"observation": _copy(observation), "reward": reward.clone(), **flags}, None
