"""EnvPool, through its Gymnasium interface."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from ..columns import Columns, take
from ..env import Env
from ..errors import require, unknown
from .conversion import StateReader, split_options
from .gymnasium_vector import BatchReader
from .info import InfoKeys, InfoReader, row_of

# Families whose dynamics and rewards do not read the step limit.
_PLAIN_LIMIT = ("classic_control", "toy_text", "box2d", "mujoco_gym")


class EnvPool(Env):
    """A pool's seeds are fixed when it is built, so seeding builds it again from its own config."""

    numpy = True

    def __init__(
        self, pool: Any, *, device: torch.device | str = "cpu", info_keys: InfoKeys = (), **options: Any
    ) -> None:
        config = pool.config
        if config["max_num_players"] != 1:
            raise ValueError("EnvPool's multi-player tasks are not supported.")
        self.simulator = pool
        changes = {"batch_size": config["num_envs"]}
        # EnvPool reports a termination on the last allowed step as a truncation only. Allowing it one step
        # more, and cutting the episode off here, keeps both flags.
        plain = any(family in kind.__module__ for kind in type(pool).__mro__ for family in _PLAIN_LIMIT)
        self._limit = config["max_episode_steps"] if plain else None
        if self._limit is not None and self._limit < 2**31 - 1:
            changes["max_episode_steps"] = self._limit + 1
        if any(config[key] != value for key, value in changes.items()):
            self._rebuild(**changes)
        self._latest_info: Mapping = {"env_id": np.arange(0)}
        info = row_of(self.simulator.reset()[1], 0, config["num_envs"])
        read = StateReader(_repaired(pool.observation_space), pool.action_space, info, **options)
        self._reader = BatchReader(read, InfoReader(info_keys, lambda: info))
        super().__init__(self._reader.specs, num_envs=config["num_envs"], device=device)

    def _rebuild(self, **changes: Any) -> None:
        old, spec = self.simulator, type(self.simulator.spec)
        self.simulator = type(old)(spec(spec.gen_config(**{**old.config, **changes})))
        vars(self.simulator).update({k: v for k, v in vars(old).items() if k.startswith("_render_")})

    def _seed(self, seeds: list[int]) -> None:
        self._rebuild(env_seed=seeds)

    def _reset(self, rows: np.ndarray) -> Columns:
        observation, info = self.simulator.reset(rows.astype(np.int32))
        return _in_order(self._reader.batch(observation, info, len(rows)), info["env_id"], rows)

    def _step(self, action: Any, rows: np.ndarray) -> Columns:
        observation, reward, terminated, truncated, info = self.simulator.step(
            self._reader.decode(action), rows
        )
        self._latest_info = info
        if self._limit is not None:
            truncated = info["elapsed_step"] >= self._limit
        data = self._reader.batch(observation, info, len(rows))
        data |= self._reader.outcome(reward, terminated, truncated, len(rows))
        return _in_order(data, info["env_id"], rows)

    def _infos(self, rows: list[int]) -> list[Mapping]:
        places = {row: place for place, row in enumerate(self._latest_info["env_id"].tolist())}
        return [row_of(self._latest_info, places[row], len(places)) if row in places else {} for row in rows]

    def _render(self, rows: list[int]) -> list[np.ndarray]:
        return list(self.simulator.render(rows))


def _in_order(data: Columns, ids: np.ndarray, rows: np.ndarray) -> Columns:
    return data if (ids == rows).all() else take(data, np.argsort(ids))


def _repaired(space: spaces.Space) -> spaces.Space:
    """EnvPool gives unbounded entries C++'s `min()` as a lower bound, which is a tiny positive number."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _repaired(part)) for key, part in space.items()])
    if not isinstance(space, spaces.Box) or space.low.dtype.kind != "f":
        return space
    limits = np.finfo(space.low.dtype)
    low = np.where((space.low == limits.tiny) | (space.low == limits.min), -np.inf, space.low)
    return spaces.Box(low, np.where(space.high == limits.max, np.inf, space.high), dtype=space.low.dtype.type)


def find(name: str, **options: Any) -> Callable[..., Env]:
    known = require("envpool", "envpool").list_all_envs()
    if name not in known:
        raise unknown("env", f"envpool/{name}", [f"envpool/{each}" for each in known])
    return partial(_build, name, **options)


def _build(name: str, *, num_envs: int, device: Any, info_keys: InfoKeys = (), **options: Any) -> Env:
    import envpool

    ours = split_options(options)
    # Without a seed EnvPool would take 42, in every pool alike.
    seed = int(np.random.default_rng().integers(2**30))
    pool = envpool.make(name, "gymnasium", num_envs=num_envs, seed=seed, **options)
    return EnvPool(pool, device=device, info_keys=info_keys, **ours)
