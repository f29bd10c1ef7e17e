"""Single Gymnasium envs, which include ALE's and MO-Gymnasium's, and those of the old `gym` package."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch

from rl_specs import Unbounded

from ..attributes import Wrappers, wrapped
from ..columns import Columns, from_tensordict, map_leaves, to_arrays
from ..errors import comes_from, require, unknown
from ..serial import Simulator
from ..specs import EnvSpecs
from . import gymnasium_state
from .conversion import StateReader, split_options
from .info import InfoKeys, InfoReader
from .mask_places import methods_of
from .masks import has_choices
from .protocol import old_form, require_spaces, reset, reset_result, step_info, wrong_step
from .spaces import modern

_NO_RESULT = object()
_REGISTERING = {
    "MiniGrid-|BabyAI-": ("minigrid", "minigrid"),
    "popgym-": ("popgym", "popgym"),
    "(highway|merge|roundabout|parking|intersection|racetrack|two-way|u-turn|exit|lane-keeping)-": (
        "highway_env",
        "highway-env",
    ),
    "Fetch|Hand(Reach|Manipulate)|AdroitHand|(Point|Ant)Maze_|FrankaKitchen": (
        "gymnasium_robotics",
        "gymnasium-robotics",
    ),
}
"""For the start of an id, the module that registers it when imported, and that module's package."""


class GymnasiumSimulator(Simulator):
    """`info_keys` names the info fields to show under `info`, with their specs or for them to be inferred.

    Other options are those of `Conversion`.
    """

    def __init__(self, env: gymnasium.Env, *, info_keys: InfoKeys = (), **options: Any) -> None:
        self.simulator, self._latest_info = env, {}
        self.restorable = gymnasium_state.restorable(env)
        # RoboHive takes a seed in `reset` but does not seed its generator with it.
        self._seeds_apart = comes_from(env.unwrapped, "robohive")
        require_spaces(env)
        # Only a reset shows whether the env gives a mask. Its result is kept, so that no episode is lost.
        self._first = self._reset() if has_choices(modern(env.action_space)) else None
        info = self._first[1] if self._first else {}
        self._read = StateReader(env.observation_space, env.action_space, info, methods_of(env), **options)
        self._decode, self._watched = self._read.decoder(), self._read.mask.watched
        self._info = InfoReader(info_keys, lambda: self._try_step()[1])
        # MO-Gymnasium's scalarising wrappers leave the vector `reward_space` in place, so ask a step.
        reward_shape = np.shape(self._try_step()[0]) if hasattr(env.unwrapped, "reward_space") else ()
        state = self._read.specs.state | self._info.specs
        self.specs = EnvSpecs(state, self._read.specs.action, Unbounded(reward_shape))
        self._plain = len(state) == 1 and self._read.changes_nothing

    def _reset(self, **seed: int | None) -> tuple[Any, Mapping]:
        return reset_result(reset(self.simulator, **seed))

    def _try_step(self) -> tuple[Any, dict]:
        self._first = None
        observation, info = self._reset()
        mask = (
            map_leaves(torch.as_tensor, state["action_mask"])
            if "action_mask" in (state := self._read(observation, info))
            else None
        )
        action = self._read.specs.action.rand(mask=mask, generator=torch.Generator())
        self._plain = True
        reward = self.step(to_arrays(from_tensordict(action)))["reward"]
        return reward, {**info, **(self._latest_info or {})}

    def reset(self, seed: int | None) -> Columns:
        first, self._first = self._first, None
        if seed is not None and self._seeds_apart:
            self.simulator.unwrapped.seed(seed)
        observation, info = first if first and seed is None else self._reset(seed=seed)
        return self._read(observation, info) | self._info(info)

    def step(self, action: Any) -> Columns:
        result: Any = _NO_RESULT
        try:
            result = self.simulator.step(self._decode(action))
            observation, reward, terminated, truncated, info = result
        except (TypeError, ValueError) as error:
            if found := old_form(error, "step") if result is _NO_RESULT else wrong_step(result):
                raise found from None
            raise
        self._latest_info = info = info if type(info) is dict else step_info(info)
        data = {
            "observation": observation,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
        }
        if not self._plain:
            return data | self._read(observation, info) | self._info(info)
        if info and not self._watched.isdisjoint(info):
            self._read.mask.refuse_late(info)
        return data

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
        base = getattr(env, "unwrapped", env)
        self._early = hasattr(base, "seed")
        self._habitat = getattr(base, "habitat_env", None)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if self._early and seed is not None:
            self.env.seed(seed)
            if self._habitat is not None:
                _reorder_episodes(self._habitat, seed)
        result = self.env.reset() if self._early else self.env.reset(seed=seed)
        paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        return result if paired else (result, {})

    def step(self, action: Any) -> Any:
        if not isinstance(result := self.env.step(action), tuple | list) or len(result) not in (4, 5):
            raise wrong_step(result)
        observation, reward, *ends, info = result
        if len(ends) == 1:
            # Habitat keeps its own time limit and does not mention it in `info`.
            late = self._habitat._past_limit() if self._habitat else info.get("TimeLimit.truncated")
            truncated = bool(ends[0] and late)
            ends = [bool(ends[0]) and not truncated, truncated]
        return observation, reward, *ends, info

    def render(self) -> Any:
        return self.env.render(mode="rgb_array") if self._early else self.env.render()

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()


def _reorder_episodes(habitat: Any, seed: int) -> None:
    """Habitat orders its episodes once, by its config's seed. All copies would play the same ones."""
    options = {name.lower(): value for name, value in habitat._config.environment.iterator_options.items()}
    habitat.episode_iterator = habitat._dataset.get_episode_iterator(**options | {"seed": seed % 2**32})


def find(id: str, **options: Any) -> Callable[[], Simulator]:
    """Looks `id` up here, so that an env registered in this process can also be built in a worker."""
    module, _, id = id.rpartition(":")
    if module:
        require(module, module.partition(".")[0].replace("_", "-"))
    elif id.startswith("ALE/") or "NoFrameskip" in id:
        require("ale_py", "ale-py")
    for pattern, (module, package) in _REGISTERING.items():
        if not _versions(id) and re.match(pattern, id):
            require(module, package)
    # Like Gymnasium, take the latest version where none is named.
    if not (versions := _versions(id)):
        error = unknown("env", id, gymnasium.registry)
        raise ValueError(f"{error} If a package registers it, name that too: package:{id}.")
    return partial(_build, max(versions, key=lambda spec: spec.version or 0), **options)


def _versions(id: str) -> list[Any]:
    return [spec for spec in gymnasium.registry.values() if id in (spec.id, spec.id.rpartition("-v")[0])]


def _build(
    spec: Any,
    *,
    info_keys: InfoKeys = (),
    pixels: bool | str = False,
    wrappers: Wrappers = (),
    **options: Any,
) -> Simulator:
    ours = split_options(options)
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
    return GymnasiumSimulator(wrapped(env, wrappers), info_keys=info_keys, **ours)
