"""Unbiased evaluation of a policy."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_envs import Env

from .protocol import Policy
from .worker import across_devices

CHUNK = 16
"""Steps per rollout: enough to hide the cost of the call, too few to run far past the last episode."""


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found: one entry for each episode, grouped by env."""

    returns: list[Any]
    """Floats. For rewards per agent or objective, lists of the reward's shape."""
    lengths: list[int]
    """The episodes' numbers of steps."""
    cut: int
    """How many episodes were stopped at `max_steps`. They count with their return so far."""

    @property
    def mean_return(self) -> float:
        """Over episodes, and over agents or objectives if there are several."""
        return float(np.mean(self.returns))


def evaluate(
    env: Env, policy: Policy | None, episodes: int, seed: int | None = None, *, max_steps: int = 100_000
) -> Evaluation:
    """Resets `env` and plays `episodes` episodes, with the policy and the env in evaluation mode.

    Each env of the batch plays a share that is fixed beforehand: counting the first episodes to end would
    favour short ones. With a `seed`, the result repeats and torch's global generator is left as it was.

    An episode is stopped after `max_steps` steps. Returns an `Evaluation` with each episode's return and
    length.
    """
    if episodes < 1 or max_steps < 1:
        raise ValueError(f"episodes and max_steps must be at least 1, but are {episodes} and {max_steps}.")
    shares = [len(range(row, episodes, env.num_envs)) for row in range(env.num_envs)]
    played: list[list[_Episode]] = [[] for _ in shares]
    act = None if policy is None else across_devices(policy, env.device, None)
    with _evaluation_mode(env, policy), _seeded(seed):
        while any(shares):
            env.reset(seed)
            _play(env, act, shares, played, max_steps)
            seed = None
    flat = [episode for row in played for episode in row]
    cut = sum(not episode.done for episode in flat)
    return Evaluation([np.asarray(e.reward).tolist() for e in flat], [e.length for e in flat], cut)


@dataclass
class _Episode:
    reward: Any = 0.0
    length: int = 0
    done: bool = False


def _play(
    env: Env, policy: Policy | None, shares: list[int], played: list[list[_Episode]], max_steps: int
) -> None:
    """Moves episodes from `shares` to `played`, until each env has none left or is stuck in one."""
    running = {row: _Episode() for row, share in enumerate(shares) if share}
    while running:
        outcome = env.rollout(CHUNK, policy)["next"]
        rewards, dones = outcome["reward"].cpu().double().numpy(), outcome["done"].tolist()
        for row in list(running):
            for reward, done in zip(rewards[row], dones[row], strict=True):
                episode = running[row]
                episode.reward, episode.length, episode.done = (
                    episode.reward + reward,
                    episode.length + 1,
                    done,
                )
                if done or episode.length == max_steps:
                    played[row].append(running.pop(row))
                    shares[row] -= 1
                    if not (done and shares[row]):
                        break
                    running[row] = _Episode()


@contextlib.contextmanager
def _evaluation_mode(env: Env, policy: Policy | None) -> Iterator[None]:
    # Module by module, because a part may have been left in evaluation mode on purpose.
    modules = list(policy.modules()) if isinstance(policy, nn.Module) else []
    modes, env_mode = [module.training for module in modules], env.training
    try:
        env.eval()
        if modules:
            modules[0].eval()
        yield
    finally:
        env.train(env_mode)
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode


@contextlib.contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus, enabled=seed is not None):
        if seed is not None:
            # Not torch.manual_seed, which would also reseed a GPU that is first used later.
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                generator.manual_seed(seed)
        yield
