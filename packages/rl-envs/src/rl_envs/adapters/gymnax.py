"""Gymnax, through its functions that do not reset by themselves."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rl_specs import Bounded, Categorical, Spec

from ..env import Env
from ..errors import require, unknown
from ..specs import EnvSpecs
from .jax import JaxEnv, state_spec_of


def adapt(env: Any, *, params: Any = None, **options: Any) -> Env:
    """`params` are the env's `EnvParams`, by default its own."""
    import jax

    params = env.default_params if params is None else params

    def reset(key: Any) -> tuple:
        key, own = jax.random.split(key)
        observation, state = env.reset_env(own, params)
        return (key, state), {"observation": observation}

    def step(carried: tuple, action: Any) -> tuple:
        key, own = jax.random.split(carried[0])
        observation, state, reward, terminated, _ = env.step_env(own, carried[1], action, params)
        ends = {"terminated": terminated, "truncated": env.is_truncated(state, params)}
        outcome = {name: jax.numpy.reshape(each, ()) for name, each in (ends | {"reward": reward}).items()}
        return (key, state), {"observation": observation, **outcome}

    # Several of its observation spaces have other shapes or bounds than the observations do.
    return JaxEnv(
        reset, step, EnvSpecs(state_spec_of(reset), _action_spec(env.action_space(params))), **options
    )


def _action_spec(space: Any) -> Spec:
    if hasattr(space, "n"):
        return Categorical(int(space.n))
    if not hasattr(space, "low"):
        raise ValueError(f"Only Gymnax's Discrete and Box can be actions here, not a {type(space).__name__}.")
    return Bounded(np.asarray(space.low, np.float32), np.asarray(space.high, np.float32), tuple(space.shape))


def find(name: str, **options: Any) -> Callable[..., Env]:
    known = require("gymnax", "gymnax").registered_envs
    if name not in known:
        raise unknown("env", f"gymnax/{name}", [f"gymnax/{each}" for each in known])
    return partial(_build, name, **options)


def _build(name: str, *, num_envs: int, device: Any, **options: Any) -> Env:
    """An option goes to the env's parameters if they have it, and else to the env."""
    import gymnax

    own = {key: options.pop(key) for key in vars(gymnax.make(name)[1]).keys() & options.keys()}
    env, params = gymnax.make(name, **options)
    return adapt(env, params=params.replace(**own), num_envs=num_envs, device=device)
