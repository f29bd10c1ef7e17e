"""The StarCraft Multi-Agent Challenge (SMAC and SMACv2), and other envs with its `get_env_info` protocol."""

from typing import Any

import numpy as np

from rl_specs import Categorical, Composite, Unbounded

from ..columns import Columns
from ..serial import Simulator
from ..specs import EnvSpecs, flags
from .agents import Groups


class SmacSimulator(Simulator):
    """The team's reward is split evenly among the agents. The game takes its seed only when it is built."""

    def __init__(self, env: Any) -> None:
        self.simulator, self._latest_info = env, {}
        info = env.get_env_info()
        self._limit, self._elapsed = info["episode_limit"], 0
        state = Composite(observation=Unbounded(info["obs_shape"]), action_mask=flags(info["n_actions"]))
        own = EnvSpecs(state, Categorical(info["n_actions"]))
        agents = Groups({f"agent_{i}": own for i in range(info["n_agents"])})
        self.groups, self.specs = agents.names, agents.specs(global_state=Unbounded(info["state_shape"]))
        self._alive: Any = np.ones(info["n_agents"], bool)

    def reset(self, seed: int | None) -> Columns:
        self.simulator.reset()
        self._elapsed = 0
        return self._state()

    def step(self, action: Columns) -> Columns:
        reward, over, info = self.simulator.step(action["agent"].tolist())
        self._elapsed, self._latest_info = self._elapsed + 1, info
        was_alive, state = self._alive, self._state()
        # SMAC has one flag for both endings, and mentions the time limit only if `continuing_episode` is set.
        truncated = over and self._elapsed >= self._limit
        terminated = over and (not truncated or info.get("battle_won", False) or not self._alive.any())
        if terminated:
            state["present"] = {"agent": np.zeros_like(was_alive)}
        return {
            **state,
            "reward": reward,
            "agent_reward": {"agent": np.full(len(was_alive), reward / len(was_alive))},
            "agent_terminated": {"agent": was_alive & ~state["present"]["agent"]},
            "terminated": terminated,
            "truncated": truncated,
        }

    def _state(self) -> Columns:
        mask = np.array(self.simulator.get_avail_actions(), bool)
        self._alive = mask[:, 1:].any(-1)  # A dead unit can only take action 0.
        return {
            "observation": {"agent": self.simulator.get_obs()},
            "action_mask": {"agent": mask},
            "present": {"agent": self._alive},
            "global_state": self.simulator.get_state(),
        }

    def render(self) -> np.ndarray:
        # SMACv2's capability wrapper does not pass the mode on to the game.
        return getattr(self.simulator, "env", self.simulator).render(mode="rgb_array")
