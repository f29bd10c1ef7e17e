"""`rl record`: a run's episodes as a dataset."""

import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from rl_buffers import datasets
from rl_envs import Env
from rl_envs.columns import leaves
from rl_specs import to_gymnasium

from ..algorithms.offline.noisy import Noisy
from ..core.limits import one_line_errors
from ..core.randomness import Randomness
from ..errors import RunError, explained

_ENVS, _CHUNK = 16, 32
_SHOWN = ("observation", "action_mask")
_RECORDED: Any = [*_SHOWN, "action", "log_prob", *(("next", key) for key in _SHOWN)]
_RECORDED += [("next", key) for key in ("reward", "terminated", "truncated", "done")]


def record(
    run: str | os.PathLike,
    out: str | os.PathLike,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    epsilon: float = 0.0,
    noise_scale: float = 0.0,
    seed: int = 0,
    checkpoint: int | str | None = None,
) -> list[float]:
    """Writes whole episodes to `out` until there are `episodes` or `steps`, and returns their returns.

    By default there are 100 episodes. The suffix of `out` picks the format, as in `datasets.write`.

    The policy is that of the folder `run`, at its last checkpoint or at `checkpoint`. `epsilon` is the chance
    of a random legal action, and `noise_scale` the deviation of noise on continuous actions, in units of half
    their range. The same `seed` gives the same episodes.
    """
    if Path(out).expanduser().exists():
        raise RunError(f"{out} already exists. Choose another --out.")
    if min(limit for limit in (episodes, steps, 1) if limit is not None) < 1:
        raise RunError("A dataset needs at least one episode and one step.")
    most_episodes, most_steps = episodes or (math.inf if steps else 100), steps or math.inf
    policy, returns = Noisy(run, checkpoint, epsilon, noise_scale), []

    def played(env: Env) -> Iterator[TensorDict]:
        taken = 0
        while True:
            for episode in _one_each(env, policy):
                yield episode
                returns.append(float(episode.get(("next", "reward")).double().sum()))
                taken += len(episode)
                if len(returns) >= most_episodes or taken >= most_steps:
                    return

    with policy.task.maker(int(min(most_episodes, _ENVS)))() as env, explained(), one_line_errors():
        options: dict[str, Any] = {}
        if os.fspath(out).startswith("minari:"):
            options["observation_space"] = to_gymnasium(env.observation_spec.to("cpu"))
            options["action_space"] = to_gymnasium(env.action_spec.to("cpu"))
        policy.to(env.device)
        with Randomness(seed, str(env.device)).active():
            # Offset, so that the episodes do not begin as a training run's or an evaluation's do.
            played_episodes = played(env.eval().seed(seed + 2**34))
            if os.fspath(out).startswith("minari:") or Path(out).suffix.lower() not in ("", ".rlb"):
                played_episodes = map(partial(_numbered_as_env, env), played_episodes)
            datasets.write(played_episodes, out, **options)
    return returns


def _numbered_as_env(env: Env, episode: TensorDict) -> TensorDict:
    """Other programs read these formats, and Gymnasium's categories may start at any number."""
    shown = {("observation",): env.observation_spec, ("next", "observation"): env.observation_spec}
    for role, spec in (shown | {("action",): env.action_spec}).items():
        for key, leaf in leaves(spec, role):
            if (start := torch.as_tensor(getattr(leaf, "start", 0)).cpu()).any():
                episode.set(key, episode.get(key).long() + start)
    return episode


def _one_each(env: Env, policy: Noisy) -> Iterator[TensorDict]:
    """One episode of each env. Taking the first to end would favour short ones."""
    env.reset()
    limit = policy.config.eval_max_steps
    chunks: list[Any] = []
    running = torch.ones(env.num_envs, dtype=torch.bool)
    while running.any() and len(chunks) * _CHUNK < limit:
        chunks.append(env.rollout(_CHUNK, policy).select(*_RECORDED, strict=False).cpu())
        running &= ~chunks[-1].get(("next", "done")).any(1)
    row: Any
    for row in torch.cat(chunks, 1).unbind(0):
        ends = row.get(("next", "done")).nonzero()
        yield row[: min(int(ends[0]) + 1, limit) if len(ends) else limit]
