"""A stretch of play, reduced to what the checks need."""

from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

from rl_envs.columns import from_tensordict, leaves

from ..data.task import Task
from ..errors import RunError

ENVS = 4
CHUNK = 125
MOST_FEATURES = 400
MOST_STATES = 500
SHOWN = ("observation", "action_mask", "present", "player")


@dataclass(frozen=True)
class Experience:
    """Arrays are `[env, time]`."""

    reward: np.ndarray
    terminated: np.ndarray
    done: np.ndarray
    elapsed: np.ndarray
    """The number of each step in its episode, from 1."""
    seen: np.ndarray
    """The numbers that an agent is shown after each step, in a further dimension. Of many, a sample."""
    largest_reward: float
    """By size, of the env's and of any single agent's."""
    states: TensorDict
    """A sample of what the policy was given."""

    @property
    def returns(self) -> np.ndarray:
        """Of the episodes that ended."""
        totals = (np.cumsum(reward)[done] for reward, done in zip(self.reward, self.done, strict=True))
        return np.concatenate([np.diff(total, prepend=0.0) for total in totals])


def gather(task: Task, policy: nn.Module | None, steps: int) -> Experience:
    """About `steps` steps in each of a few envs. Without a policy, actions are random."""
    chunks = -(-steps // CHUNK)
    outcomes, states, largest = [], [], 0.0
    with task.maker(ENVS)() as env:
        env.seed(0)
        for _ in range(chunks):
            try:
                rollout = env.rollout(CHUNK, policy).cpu()
            except Exception as error:
                raise RunError(f"Playing {task.name} failed: {type(error).__name__}: {error}") from error
            outcome = rollout["next"]
            parts = leaves(from_tensordict(outcome.select(*SHOWN, strict=False)))
            shown = torch.cat([part.reshape(ENVS, CHUNK, -1).float() for _, part in parts], -1)
            shown = shown[..., :: -(-shown.shape[-1] // MOST_FEATURES)].clone()
            outcomes.append([outcome["reward"].double(), outcome["terminated"], outcome["done"], shown])
            rewards = leaves(from_tensordict(outcome.select("reward", "agent_reward", strict=False)))
            largest = max(largest, *(float(reward.nan_to_num(0, 0, 0).abs().max()) for _, reward in rewards))
            given = rollout.exclude("next", "action", "draw", "log_prob").reshape(-1)
            states.append(given[torch.randperm(len(given))[: -(-MOST_STATES // chunks)]])
    reward, terminated, done, seen = (torch.cat(parts, 1).numpy() for parts in zip(*outcomes, strict=True))
    time = np.arange(1, done.shape[1] + 1)
    last_end = np.maximum.accumulate(np.pad(np.where(done, time, 0), ((0, 0), (1, 0)))[:, :-1], 1)
    return Experience(reward, terminated, done, time - last_end, seen, largest, TensorDict.cat(states))
