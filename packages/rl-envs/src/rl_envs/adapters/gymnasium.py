"""Single Gymnasium envs, which include ALE's and MO-Gymnasium's."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from rl_specs import Composite, Spec, Unbounded

from ..columns import Columns
from ..errors import require, unknown
from ..serial import Simulator
from ..specs import EnvSpecs
from . import gymnasium_state
from .spaces import StateReader, decoder, spec_of

InfoKeys = Sequence[str] | Mapping[str, Spec]


class GymnasiumSimulator(Simulator):
    """`info_keys` names the info fields to show under `info`, with their specs or for them to be inferred."""

    def __init__(self, env: gymnasium.Env, *, info_keys: InfoKeys = ()) -> None:
        self.env = env
        self.restorable = gymnasium_state.restorable(env)
        # Only a reset shows whether the env gives a mask. Its result is kept, so that no episode is lost.
        self._first = env.reset() if may_have_mask(env.action_space) else None
        self._read = StateReader(
            env.observation_space, env.action_space, self._first[1] if self._first else {}
        )
        self._decode = decoder(env.action_space)
        self._info = InfoReader(info_keys, self._sample_info)
        reward_space = getattr(env.unwrapped, "reward_space", None)
        self.specs = EnvSpecs(
            Composite({**self._read.spec, **self._info.specs}),
            spec_of(env.action_space),
            Unbounded(shape=self._reward_shape(reward_space)),
        )

    def _reward_shape(self, reward_space: Any) -> tuple[int, ...]:
        if not isinstance(reward_space, spaces.Box):
            return ()
        # MO-Gymnasium's scalarising wrappers leave the vector `reward_space` in place.
        wrapped = self.env is not self.env.unwrapped
        return np.shape(self._try_step()[1]) if wrapped else reward_space.shape

    def _try_step(self) -> tuple:
        self._first = None
        _, info = self.env.reset()
        mask = info.get("action_mask")
        action = self.env.action_space.sample(None if mask is None else np.asarray(mask, np.int8))
        *result, later = self.env.step(action)
        return *result, {**info, **later}

    def _sample_info(self) -> dict:
        return self._try_step()[-1]

    def reset(self, seed: int | None) -> Columns:
        first, self._first = self._first, None
        observation, info = first if first and seed is None else self.env.reset(seed=seed)
        return {**self._read(observation, info), **self._info(info)}

    def step(self, action: Any) -> Columns:
        observation, reward, terminated, truncated, info = self.env.step(self._decode(action))
        data = self._read(observation, info)
        data["reward"], data["terminated"], data["truncated"] = reward, terminated, truncated
        if self._info.specs:
            data.update(self._info(info))
        return data

    def attribute(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name)

    def render(self) -> Any:
        if self.env.render_mode != "rgb_array":
            raise ValueError('To render, make the env with render_mode="rgb_array".')
        return self.env.render()

    def state_dict(self) -> Any:
        return gymnasium_state.save(self.env)

    def load_state_dict(self, saved: Any) -> None:
        self._first = None
        gymnasium_state.load(self.env, saved)

    def close(self) -> None:
        self.env.close()


class InfoReader:
    """Picks fields from info dicts. A field that is absent, as many are after a reset, reads as zeros."""

    def __init__(self, keys: InfoKeys, sample: Callable[[], dict]) -> None:
        if keys and not isinstance(keys, Mapping):
            info = sample()
            keys = {key: _spec_like(key, info) for key in ([keys] if isinstance(keys, str) else keys)}
        self._zeros = {key: spec.zero().numpy() for key, spec in dict(keys).items()}
        self.specs = {"info": Composite(dict(keys))} if keys else {}

    def __call__(self, info: dict) -> Columns:
        return {"info": {k: info.get(k, zero) for k, zero in self._zeros.items()}} if self._zeros else {}


def _spec_like(key: str, info: dict) -> Spec:
    if key not in info:
        error = unknown("info field", key, info)
        raise ValueError(f"{error} For a field that appears later, pass info_keys={{{key!r}: spec}}.")
    value = np.asarray(info[key])
    if value.dtype.kind not in "biuf":
        raise ValueError(f"The info field {key!r} is a {type(info[key]).__name__}, not a number or an array.")
    # One sample of 0 does not prove that a number stays whole, so only arrays keep an integer type.
    whole = value.dtype.kind in "iu" and value.ndim > 0
    return Unbounded(shape=value.shape, dtype=torch.int64 if whole else torch.float32)


def may_have_mask(action_space: spaces.Space) -> bool:
    return isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete)


def find(id: str, **options: Any) -> Callable[[], Simulator]:
    """Looks `id` up here, so that an env registered in this process can also be built in a worker."""
    module, _, id = id.rpartition(":")
    if module:
        require(module, module)
    elif id.startswith("ALE/") or "NoFrameskip" in id:
        require("ale_py", "ale-py")
    try:
        spec = gymnasium.spec(id)
    except gymnasium.error.Error:
        raise unknown("env", id, gymnasium.registry) from None
    return partial(_build, spec, **options)


def _build(spec: Any, *, info_keys: InfoKeys = (), pixels: bool | str = False, **options: Any) -> Simulator:
    if pixels not in (False, True, "with_state"):
        raise ValueError(f'pixels must be False, True or "with_state", but is {pixels!r}.')
    if pixels:
        options["render_mode"] = "rgb_array"
    env = gymnasium.make(spec, **{"disable_env_checker": True, **options})
    if pixels:
        env = gymnasium.wrappers.AddRenderObservation(env, render_only=pixels is True)
    return GymnasiumSimulator(env, info_keys=info_keys)
