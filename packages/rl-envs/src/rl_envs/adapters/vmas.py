"""VMAS, whose batch stays on its device."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl_specs import Composite

from ..columns import Columns, take
from ..env import Env
from ..errors import require, unknown
from ..specs import EnvSpecs
from .agents import Groups
from .lockstep import LockstepEnv
from .spaces import modern, spec_of


class Vmas(LockstepEnv):
    def __init__(self, env: Any) -> None:
        env.terminated_truncated = True
        self._names = [agent.name for agent in env.agents]
        observations, actions = (
            self._by_name(modern(env.observation_space)),
            self._by_name(modern(env.action_space)),
        )
        own = {
            n: EnvSpecs(Composite(observation=spec_of(observations[n])), spec_of(actions[n]))
            for n in self._names
        }
        self._agents = Groups(own)
        self.groups = self._agents.names
        super().__init__(env, self._agents.specs(), num_envs=env.num_envs, device=env.device)
        self._random_state = list(env.vmas_random_state)

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """VMAS keeps one random state for all its instances, so an evaluation would disturb training."""
        shared = self.simulator.vmas_random_state
        others, shared[:] = list(shared), self._random_state
        try:
            yield
        finally:
            self._random_state, shared[:] = list(shared), others

    def _by_name(self, values: Any) -> Any:
        return values if hasattr(values, "keys") else dict(zip(self._names, values, strict=True))

    def _gather(self, value: Callable[[str], Any]) -> Columns:
        return self._agents.gather(value, partial(torch.stack, dim=1))

    def _state_of(self, observations: Any, present: Tensor) -> Columns:
        return {
            "observation": self._gather(self._by_name(observations).get),
            "present": self._gather(lambda _: present),
        }

    def _reset_rows(self, rows: Tensor, seeds: list[int] | None) -> Columns:
        with self._own_randomness():
            if len(rows) == self.num_envs:
                observations = self.simulator.reset(seed=seeds and seeds[0])
            else:
                *earlier, last = rows.tolist()
                for row in earlier:
                    self.simulator.reset_at(row, return_observations=False)
                observations = self.simulator.reset_at(last)
        return take(self._state_of(observations, ~self._never), rows)

    def _step_all(self, action: Columns) -> tuple[Columns, None]:
        actions = {
            name: action[group][:, i] for group, names in self.groups.items() for i, name in enumerate(names)
        }
        with self._own_randomness():
            observations, rewards, terminated, truncated, _ = self.simulator.step(actions)
        rewards = {name: reward.float() for name, reward in self._by_name(rewards).items()}
        return {
            **self._state_of(observations, ~terminated),
            "reward": torch.stack(list(rewards.values())).sum(0),
            "agent_reward": self._gather(rewards.__getitem__),
            "agent_terminated": self._gather(lambda _: terminated),
            "terminated": terminated,
            "truncated": truncated,
        }, None

    def _detach(self) -> None:
        self.simulator.world.zero_grad()

    def _render(self, rows: list[int]) -> list:
        return [self.simulator.render(mode="rgb_array", env_index=row) for row in rows]


def find(name: str, **options: Any) -> Callable[..., Env]:
    vmas = require("vmas", "vmas")
    known = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]
    if name not in known:
        raise unknown("env", f"vmas/{name}", [f"vmas/{each}" for each in known])
    return partial(_build, name, **options)


def _build(name: str, **options: Any) -> Env:
    import vmas

    # Most scenarios never end by themselves, and VMAS asserts that actions are within bounds.
    defaults = {"max_steps": 100, "clamp_actions": True, "seed": secrets.randbits(31)}
    return Vmas(vmas.make_env(name, **{**defaults, **options}))
