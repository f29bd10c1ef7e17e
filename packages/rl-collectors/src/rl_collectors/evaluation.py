"""Unbiased evaluation of a policy."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from rl_envs import Env, Tracker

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
    tracked: dict[str, list[float]] = field(default_factory=dict)
    """Each measure that the env gave, with NaN for the episodes that did not give it."""

    @property
    def mean_return(self) -> float:
        """Over episodes, and over agents or objectives if there are several."""
        return float(np.mean(self.returns))


def evaluate(
    env: Env,
    policy: Policy | None,
    episodes: int,
    seed: int | None = None,
    *,
    max_steps: int = 100_000,
    track: Sequence[str] | Mapping[str, str] = (),
) -> Evaluation:
    """Resets `env` and plays `episodes` episodes, with the policy and the env in evaluation mode.

    Each env of the batch plays a share that is fixed beforehand: counting the first episodes to end would
    favour short ones. With a `seed`, the result repeats and torch's global generator is left as it was.

    An episode is stopped after `max_steps` steps. Returns an `Evaluation` with each episode's return and
    length, and with `is_success` and the entries of `info` that `track` names, as for `rl_envs.Tracker`.
    """
    if episodes < 1 or max_steps < 1:
        raise ValueError(f"episodes and max_steps must be at least 1, but are {episodes} and {max_steps}.")
    shares = [len(range(row, episodes, env.num_envs)) for row in range(env.num_envs)]
    played: list[list[_Episode]] = [[] for _ in shares]
    act = None if policy is None else across_devices(policy, env.device, None)
    with _evaluation_mode(env, policy), _seeded(seed), Tracker(env, track) as tracker:
        while any(shares):
            env.reset(seed)
            _play(env, act, shares, played, max_steps, tracker)
            seed = None
    flat = [episode for row in played for episode in row]
    cut = sum(not episode.done for episode in flat)
    measures = {name: [tracker.filled(name, e.tracked[name]) for e in flat] for name in flat[0].tracked}
    tracked = {name: values for name, values in measures.items() if not all(map(math.isnan, values))}
    return Evaluation([np.asarray(e.reward).tolist() for e in flat], [e.length for e in flat], cut, tracked)


@dataclass
class _Episode:
    reward: Any = 0.0
    length: int = 0
    done: bool = False
    tracked: dict[str, float] = field(default_factory=dict)


def _play(
    env: Env,
    policy: Policy | None,
    shares: list[int],
    played: list[list[_Episode]],
    max_steps: int,
    tracker: Tracker,
) -> None:
    """Moves episodes from `shares` to `played`, until each env has none left or is stuck in one."""
    running = {row: _Episode() for row, share in enumerate(shares) if share}
    while running:
        # An episode is cut only at the end of a rollout, where the tracker holds its measures.
        rollout = env.rollout(min(CHUNK, max_steps - max(e.length for e in running.values())), policy)
        outcome, ended = rollout["next"], _by_env(tracker.take(rollout))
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
                    own = ended.get(row, {})
                    episode.tracked = (
                        {name: own[name].pop(0) for name in own} if done else tracker.so_far(row)
                    )
                    played[row].append(running.pop(row))
                    shares[row] -= 1
                    if not (done and shares[row]):
                        break
                    running[row] = _Episode()


def _by_env(ended: Mapping[str, list[tuple[int, float]]]) -> dict[int, dict[str, list[float]]]:
    rows: dict[int, dict[str, list[float]]] = {}
    for name, pairs in ended.items():
        for row, value in pairs:
            rows.setdefault(row, {}).setdefault(name, []).append(value)
    return rows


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
