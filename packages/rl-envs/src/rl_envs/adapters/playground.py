"""MuJoCo Playground on MJX, whose envs have the interface of Brax's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..env import Env
from ..errors import require, unknown
from .jax import from_states


def adapt(env: Any, *, max_steps: int | None = None, **options: Any) -> Env:
    """Its own wrappers for batching, time limits and autoreset are replaced by ours."""
    env = env.unwrapped
    config = env._config
    if config.get("impl", "jax") != "jax":
        raise ValueError("Make the env with the setting impl='jax': Warp's state cannot be batched here.")
    if config.get("action_repeat", 1) != 1:
        raise ValueError("Playground's action_repeat is not supported. Repeat actions with a transform.")
    return from_states(env, max_steps=max_steps or config.episode_length, **options)


def find(name: str, **options: Any) -> Callable[..., Env]:
    known = require("mujoco_playground", "playground").registry.ALL_ENVS
    if name not in known:
        raise unknown("env", f"playground/{name}", [f"playground/{each}" for each in known])
    return partial(_build, name, **options)


def _build(name: str, *, num_envs: int, device: Any, **options: Any) -> Env:
    from mujoco_playground import registry

    env = registry.load(name, config_overrides={"impl": "jax", **options})
    return adapt(env, num_envs=num_envs, device=device)
