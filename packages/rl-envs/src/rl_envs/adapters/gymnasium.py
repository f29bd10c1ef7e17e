"""Single Gymnasium envs, which include ALE's and MO-Gymnasium's, and those of the old `gym` package."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch

from rl_specs import Unbounded

from ..columns import Columns, from_tensordict, to_arrays
from ..errors import comes_from, require, unknown
from ..serial import Simulator
from ..specs import EnvSpecs
from . import gymnasium_state
from .info import InfoKeys, InfoReader
from .spaces import StateReader, decoder, mask_size, modern, spec_of


class GymnasiumSimulator(Simulator):
    """`info_keys` names the info fields to show under `info`, with their specs or for them to be inferred."""

    def __init__(self, env: gymnasium.Env, *, info_keys: InfoKeys = ()) -> None:
        self.simulator = env
        self.restorable = gymnasium_state.restorable(env)
        # RoboHive takes a seed in `reset` but does not seed its generator with it.
        self._seeds_apart = comes_from(env.unwrapped, "robohive")
        # Only a reset shows whether the env gives a mask. Its result is kept, so that no episode is lost.
        self._first = env.reset() if mask_size(env.action_space) else None
        info = self._first[1] if self._first else {}
        # The convention of sb3-contrib. A mask in the observation or in `info` comes first.
        self._masks: Any = None
        if self._first and "action_mask" not in info and env.has_wrapper_attr("action_masks"):
            self._masks = partial(env.get_wrapper_attr, "action_masks")
        info = self._with_mask(info)
        self._read = StateReader(env.observation_space, env.action_space, info)
        self._decode = decoder(env.action_space)
        self._info = InfoReader(info_keys, lambda: self._try_step()[1])
        # MO-Gymnasium's scalarising wrappers leave the vector `reward_space` in place, so ask a step.
        reward_shape = np.shape(self._try_step()[0]) if hasattr(env.unwrapped, "reward_space") else ()
        state = self._read.spec | self._info.specs
        self.specs = EnvSpecs(state, spec_of(env.action_space), Unbounded(reward_shape))
        self._plain = len(state) == 1 and isinstance(env.observation_space, gymnasium.spaces.Box)

    def _with_mask(self, info: dict) -> dict:
        if self._masks is None:
            return info
        mask = self._masks()
        return {**info, "action_mask": mask() if callable(mask) else mask}

    def _try_step(self) -> tuple[Any, dict]:
        self._first = None
        observation, info = self.simulator.reset()
        mask = self._read(observation, self._with_mask(info)).get("action_mask")
        action = spec_of(self.simulator.action_space).rand(mask=mask, generator=torch.Generator())
        _, reward, _, _, later = self.simulator.step(self._decode(to_arrays(from_tensordict(action))))
        return reward, {**info, **later}

    def reset(self, seed: int | None) -> Columns:
        first, self._first = self._first, None
        if seed is not None and self._seeds_apart:
            self.simulator.unwrapped.seed(seed)
        observation, info = first if first and seed is None else self.simulator.reset(seed=seed)
        return {**self._read(observation, self._with_mask(info)), **self._info(info)}

    def step(self, action: Any) -> Columns:
        observation, reward, terminated, truncated, info = self.simulator.step(self._decode(action))
        data = {
            "observation": observation,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
        }
        return (
            data
            if self._plain
            else {**data, **self._read(observation, self._with_mask(info)), **self._info(info)}
        )

    def attribute(self, name: str) -> Any:
        if isinstance(self.simulator, OldGym):
            return getattr(self.simulator.env, name)
        return self.simulator.get_wrapper_attr(name)

    def state_dict(self) -> Any:
        return gymnasium_state.save(self.simulator)

    def load_state_dict(self, saved: Any) -> None:
        self._first = None
        gymnasium_state.load(self.simulator, saved)


class OldGym(gymnasium.Env):
    """An env of the old `gym` package, before or after its change of interface. Habitat's are the former."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space, self.action_space = modern(env.observation_space), modern(env.action_space)
        # Version 0.26 dropped `seed` along with the single `done` flag.
        self._early = hasattr(env.unwrapped, "seed")
        self._habitat = getattr(env.unwrapped, "habitat_env", None)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if self._early and seed is not None:
            self.env.seed(seed)
        result = self.env.reset() if self._early else self.env.reset(seed=seed)
        paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        return result if paired else (result, {})

    def step(self, action: Any) -> Any:
        observation, reward, *ends, info = self.env.step(action)
        if len(ends) == 1:
            # Habitat keeps its own time limit and does not mention it in `info`.
            late = self._habitat._past_limit() if self._habitat else info.get("TimeLimit.truncated")
            truncated = bool(ends[0] and late)
            ends = [bool(ends[0]) and not truncated, truncated]
        return observation, reward, *ends, info

    def render(self) -> Any:
        return self.env.render(mode="rgb_array") if self._early else self.env.render()

    def close(self) -> None:
        self.env.close()


def find(id: str, **options: Any) -> Callable[[], Simulator]:
    """Looks `id` up here, so that an env registered in this process can also be built in a worker."""
    module, _, id = id.rpartition(":")
    if module:
        require(module, module.partition(".")[0].replace("_", "-"))
    elif id.startswith("ALE/") or "NoFrameskip" in id:
        require("ale_py", "ale-py")
    # Like Gymnasium, take the latest version where none is named.
    versions = [spec for spec in gymnasium.registry.values() if id in (spec.id, spec.id.rpartition("-v")[0])]
    if not versions:
        raise unknown("env", id, gymnasium.registry)
    return partial(_build, max(versions, key=lambda spec: spec.version or 0), **options)


def _build(spec: Any, *, info_keys: InfoKeys = (), pixels: bool | str = False, **options: Any) -> Simulator:
    if pixels not in (False, True, "with_state"):
        raise ValueError(f'pixels must be False, True or "with_state", but is {pixels!r}.')
    if pixels:
        options["render_mode"] = "rgb_array"
    try:
        env = gymnasium.make(spec, **{"disable_env_checker": True, **options})
    except gymnasium.error.DependencyNotInstalled as error:
        raise ModuleNotFoundError(str(error)) from None
    if pixels:
        env = gymnasium.wrappers.AddRenderObservation(env, render_only=pixels is True)
    return GymnasiumSimulator(env, info_keys=info_keys)
