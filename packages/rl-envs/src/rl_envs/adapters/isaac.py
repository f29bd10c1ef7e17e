"""Isaac Lab and Isaac Gym: batches of tensors that stay on their device and live in reused buffers."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rl_specs import Composite, Spec, Unbounded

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
    """Isaac Lab resets within the step, and keeps the final observation if `cfg.compute_final_obs` is set."""

    def __init__(self, env: Any) -> None:
        base = env.unwrapped
        self._latest = _copy(env.reset()[0])
        self._extras: Mapping = {}
        specs = EnvSpecs(Composite(observation=_specs_like(self._latest)), spec_of(base.single_action_space))
        super().__init__(env, specs, num_envs=base.num_envs, device=base.device)
        self._has_final = getattr(base.cfg, "compute_final_obs", False)
        if not self._has_final:
            warnings.warn(
                "Isaac Lab discards final observations, so each episode's last step repeats the one before. "
                "Set cfg.compute_final_obs = True if your version has it.",
                stacklevel=2,
            )

    def _reset_rows(self, rows: Tensor, seeds: list[int] | None) -> Columns:
        base = self.simulator.unwrapped
        if len(rows) == self.num_envs:
            observation, _ = self.simulator.reset(seed=seeds and seeds[0])
        elif "env_ids" in inspect.signature(base.reset).parameters:
            observation, _ = base.reset(env_ids=rows)
        else:
            raise self._cannot_reset_rows()
        self._latest = _copy(observation)
        return {"observation": take(self._latest, rows)}

    def _step_all(self, action: Tensor) -> tuple[Columns, Columns]:
        observation, reward, terminated, truncated, extras = self.simulator.step(action.clone())
        self._extras = extras
        final = from_tensordict(extras.get("final_obs", self._latest)) if self._has_final else self._latest
        self._latest, done = _copy(observation), terminated | truncated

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
