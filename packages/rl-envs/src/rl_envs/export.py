"""Our envs behind Gymnasium's interfaces."""

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from tensordict import TensorDictBase

import rl_specs

from .adapters.observations import encoding
from .adapters.spaces import decoder
from .columns import Columns, from_tensordict, map_leaves, take, to_arrays, to_device
from .env import Env
from .factory import Task, make


def to_gymnasium(env: Env, *, vector: bool | None = None, render_mode: str | None = None) -> Any:
    """A `gymnasium.Env` for one env, or a same-step `VectorEnv` for several or if `vector` is set.

    Whatever the env shows beside the observation, such as `action_mask`, goes into `info`.
    Gymnasium's recording wrappers need `render_mode="rgb_array"`, and an env that renders.
    """
    if vector is False and env.num_envs > 1:
        raise ValueError(f"A gymnasium.Env is one env, but this batch has {env.num_envs}.")
    if render_mode not in (None, "rgb_array"):
        raise ValueError(f'render_mode must be None or "rgb_array", but is {render_mode!r}.')
    exported = ExportedVectorEnv(env) if vector or env.num_envs > 1 else ExportedEnv(env)
    exported.render_mode = render_mode
    exported.metadata = {**exported.metadata, "render_modes": ["rgb_array"], "render_fps": 30}
    return exported


def register(id: str, env: Task, **options: Any) -> None:
    """Lets `gymnasium.make(id)` and `gymnasium.make_vec(id)` build what `make(env, **options)` does."""

    def build(num_envs: int | None = None, render_mode: str | None = None, **more: Any) -> Any:
        built = make(env, num_envs, **copy.deepcopy(options) | more)
        return to_gymnasium(built, vector=num_envs is not None, render_mode=render_mode)

    gymnasium.register(id, entry_point=build, vector_entry_point=build)


class _Bridge:
    """Steps an env with Gymnasium's values."""

    def __init__(self, env: Env) -> None:
        if isinstance(env.action_spec, rl_specs.OneHot):
            raise ValueError("Gymnasium has no space for one-hot actions.")
        self.env = env
        self.observations = rl_specs.to_gymnasium(env.observation_spec)
        self.actions = rl_specs.to_gymnasium(env.action_spec)
        self.decode_one = decoder(self.observations)
        self._encode = encoding(self.actions, "action").encode
        self._action_like = to_arrays(from_tensordict(env.action_spec.zero((env.num_envs,))))
        self._state: Any = None
        self._restarted = False

    def reset(self, seed: int | None) -> Columns:
        # After an ending our env has already started the next episode.
        if seed is not None or not self._restarted:
            self._state = self.env.reset(seed)
        self._restarted = False
        return _arrays(self._state)

    def step(self, action: Any) -> tuple[Columns, Columns]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        action = map_leaves(_shaped_like, self._action_like, self._encode(action))
        transition, self._state = self.env.step(self._state.set("action", to_device(action, self.env.device)))
        self._restarted = bool(self._state["is_init"].all())
        return _arrays(transition["next"]), _arrays(self._state)


def _shaped_like(like: np.ndarray, value: Any) -> np.ndarray:
    return np.array(value, like.dtype).reshape(like.shape)


def _arrays(data: TensorDictBase) -> Columns:
    return map_leaves(np.copy, to_arrays(from_tensordict(data)))


def _info(data: Columns) -> dict[str, Any]:
    hidden = ("observation", "reward", "terminated", "truncated", "done", "is_init", "info")
    info = {**data.get("info", {}), **{key: value for key, value in data.items() if key not in hidden}}
    if "action_mask" in info:
        info["action_mask"] = map_leaves(lambda mask: mask.astype(np.int8), info["action_mask"])
    return info


class ExportedEnv(gymnasium.Env):
    def __init__(self, env: Env) -> None:
        self._bridge = _Bridge(env)
        self.observation_space, self.action_space = self._bridge.observations, self._bridge.actions

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        state = take(self._bridge.reset(seed), 0)
        return self._bridge.decode_one(state["observation"]), _info(state)

    def step(self, action: Any) -> tuple:
        data = take(self._bridge.step(action)[0], 0)
        reward = data["reward"] if data["reward"].ndim else float(data["reward"])
        observation = self._bridge.decode_one(data["observation"])
        return observation, reward, bool(data["terminated"]), bool(data["truncated"]), _info(data)

    def render(self) -> Any:
        return self._bridge.env.render()[0].numpy() if self.render_mode else None

    def close(self) -> None:
        self._bridge.env.close()


class ExportedVectorEnv(VectorEnv):
    def __init__(self, env: Env) -> None:
        self._bridge = _Bridge(env)
        self.num_envs, self.metadata = env.num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = (
            self._bridge.observations,
            self._bridge.actions,
        )
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        self.action_space = batch_space(self.single_action_space, env.num_envs)
        self._decode = decoder(self.single_observation_space, batched=True)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if options and "reset_mask" in options:
            raise ValueError("This vector env resets within the step and takes no reset_mask.")
        super().reset(seed=seed)
        state = self._bridge.reset(seed)
        return self._decode(state["observation"]), _marked(_info(state), np.ones(self.num_envs, bool))

    def step(self, actions: Any) -> tuple:
        data, state = self._bridge.step(actions)
        info = _marked({**_info(data), **_info(state)}, np.ones(self.num_envs, bool))
        if data["done"].any():
            final = np.full(self.num_envs, None, object)
            for row in np.flatnonzero(data["done"]):
                final[row] = self._bridge.decode_one(take(data["observation"], row))
            info |= _marked({"final_obs": final, "final_info": _info(data)}, data["done"])
        return self._decode(state["observation"]), data["reward"], data["terminated"], data["truncated"], info

    def render(self) -> Any:
        return tuple(self._bridge.env.render().numpy()) if self.render_mode else None

    def close_extras(self, **options: Any) -> None:
        self._bridge.env.close()


def _marked(info: dict[str, Any], rows: np.ndarray) -> dict[str, Any]:
    """Adds Gymnasium's `_key` entries, which say which envs gave `key`."""
    nested = {key: _marked(value, rows) if type(value) is dict else value for key, value in info.items()}
    return {**nested, **{f"_{key}": rows for key in info}}
