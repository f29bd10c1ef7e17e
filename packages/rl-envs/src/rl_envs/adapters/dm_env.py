"""The `dm_env` protocol: dm_control and, with a list of players, Melting Pot and dm_control's soccer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_specs import Unbounded

from ..columns import Columns, map_leaves
from ..errors import comes_from, require, unknown
from ..serial import Simulator
from .agents import Groups
from .conversion import StateReader, split_options
from .gymnasium_state import load_physics, save_physics
from .spaces import spec_of

_MAP = "WORLD.RGB"
_PERMITTED = ["COLLECTIVE_REWARD", "HUNGER", "INVENTORY", "MY_OFFER", "OFFERS", "READY_TO_SHOOT", "RGB"]
_PERMITTED += ["STAMINA", "VOTING"]


def space_of(spec: Any) -> spaces.Space:
    """The Gymnasium space of a nest of `dm_env` specs. Jumanji's have the same attributes."""
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, space_of(part)) for key, part in spec.items()])
    if isinstance(spec, list | tuple):
        return spaces.Tuple([space_of(part) for part in spec])
    dtype = np.dtype(spec.dtype)
    if hasattr(spec, "num_values"):
        counts = np.asarray(spec.num_values)
        return spaces.MultiDiscrete(counts) if counts.ndim else spaces.Discrete(int(counts))
    if hasattr(spec, "minimum"):
        low, high = spec.minimum, spec.maximum
    elif dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        low, high = (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
    low, high = (np.broadcast_to(np.asarray(bound, dtype), spec.shape) for bound in (low, high))
    return spaces.Box(low, high, spec.shape, dtype.type)


class _DmBase(Simulator):
    def _restart(self, seed: int | None) -> Any:
        # The protocol has no seeding; these are where dm_control's suite and composer keep their generators.
        env = self.simulator
        random = getattr(env, "random_state", None) or getattr(getattr(env, "task", None), "random", None)
        if seed is not None and random is not None:
            random.seed(seed)
        return env.reset()

    def render(self) -> np.ndarray:
        if not hasattr(self.simulator, "physics"):
            return super().render()
        return self.simulator.physics.render(camera_id=0)


def _reader(observation_spec: Any, action_spec: Any, options: Mapping[str, Any]) -> StateReader:
    return StateReader(space_of(observation_spec), space_of(action_spec), {}, lift=False, **options)


def _ends(step: Any) -> Columns:
    """An episode that ends with a discount above zero was cut off."""
    terminated = step.last() and not np.any(step.discount)
    return {"terminated": terminated, "truncated": step.last() and not terminated}


class DmSimulator(_DmBase):
    def __init__(self, env: Any, **options: Any) -> None:
        self.simulator = env
        self._read = _reader(env.observation_spec(), env.action_spec(), options)
        self._decode = self._read.decoder()
        self.specs = replace(self._read.specs, reward=Unbounded(env.reward_spec().shape))

    def reset(self, seed: int | None) -> Columns:
        return self._read(self._restart(seed).observation, {})

    def step(self, action: Any) -> Columns:
        step = self.simulator.step(self._decode(action))
        return {**self._read(step.observation, {}), "reward": step.reward, **_ends(step)}


class SuiteSimulator(DmSimulator):
    """A task of dm_control's suite, whose state can be saved.

    A reset may move targets or terrain in the model, so loading first repeats the episode's reset.
    """

    restorable = True

    def reset(self, seed: int | None) -> Columns:
        if seed is not None:
            self.simulator.task.random.seed(seed)
        self._samples_at_reset = self.simulator.task.random.get_state(legacy=False)
        return super().reset(None)

    def state_dict(self) -> dict[str, Any]:
        env = self.simulator
        draws = (self._samples_at_reset, env.task.random.get_state(legacy=False))
        return {
            "draws": [map_leaves(lambda leaf: np.asarray(leaf).tolist(), own) for own in draws],
            "physics": save_physics(env.physics.model.ptr, env.physics.data.ptr),
            "steps": env._step_count,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        import mujoco

        env, (at_reset, latest) = self.simulator, saved["draws"]
        env.task.random.set_state(at_reset)
        self.reset(None)
        env.task.random.set_state(latest)
        env._step_count = saved["steps"]
        load_physics(env.physics.model.ptr, env.physics.data.ptr, saved["physics"])
        # dm_control ends each step with the first half of the next.
        mujoco.mj_step1(env.physics.model.ptr, env.physics.data.ptr)


class DmPlayersSimulator(_DmBase):
    """An env whose observations, actions and rewards are lists with an item per player.

    Melting Pot's players see only what its scenarios permit. With `global_state`, the whole map is shown too.
    """

    def __init__(self, env: Any, *, global_state: bool = False, **options: Any) -> None:
        self.simulator, self._melting_pot = env, comes_from(env, "meltingpot")
        observations = env.observation_spec()
        if global_state and _MAP not in observations[0]:
            raise ValueError(f"global_state needs the observation {_MAP}, which this env does not give.")
        shared = {"global_state": spec_of(space_of(observations[0][_MAP]))} if global_state else {}
        self._shows_map = global_state
        pairs = zip(map(self._permitted, observations), env.action_spec(), strict=True)
        self._read = {f"player_{i}": _reader(*pair, options) for i, pair in enumerate(pairs)}
        self._names, self._decode = list(self._read), [read.decoder() for read in self._read.values()]
        self._agents = Groups({name: read.specs for name, read in self._read.items()})
        self.groups, self.specs = self._agents.names, self._agents.specs(**shared)

    def _permitted(self, observation: Any) -> Any:
        """In a fixed order: Melting Pot's own changes from one process to the next."""
        if not self._melting_pot:
            return observation
        return {key: observation[key] for key in _PERMITTED if key in observation}

    def reset(self, seed: int | None) -> Columns:
        return self._state(self._restart(seed), present=True)

    def step(self, action: Columns) -> Columns:
        actions = self._agents.split(action)
        step = self.simulator.step(
            [decode(actions[n]) for n, decode in zip(self._names, self._decode, strict=True)]
        )
        ends, rewards = _ends(step), dict(zip(self._names, map(float, step.reward), strict=True))
        outcome = self._agents.outcome(rewards, lambda _: ends["terminated"])
        return {**self._state(step, present=not ends["terminated"]), **outcome, **ends}

    def _state(self, step: Any, present: bool) -> Columns:
        own = zip(self._read.items(), step.observation, strict=True)
        states = {name: read(self._permitted(seen), {}) for (name, read), seen in own}
        shared = {"global_state": step.observation[0][_MAP]} if self._shows_map else {}
        return self._agents.state(states, lambda _: present) | shared


def adapt(env: Any, **options: Any) -> Simulator:
    if type(env).__module__ == "dm_control.rl.control" and hasattr(env.task, "random"):
        return SuiteSimulator(env, **options)
    several = isinstance(env.reward_spec(), list | tuple)
    return (DmPlayersSimulator if several else DmSimulator)(env, **options)


def find(name: str, **options: Any) -> Callable[[], Simulator]:
    suite = require("dm_control.suite", "dm_control")
    known = {f"{domain}-{task}": (domain, task) for domain, task in suite.ALL_TASKS}
    if name not in known:
        raise unknown("env", f"dm_control/{name}", [f"dm_control/{each}" for each in known])
    return partial(_build, *known[name], **options)


def _build(
    domain: str, task: str, *, pixels: bool | str = False, render_kwargs: dict | None = None, **options: Any
) -> Simulator:
    from dm_control import suite
    from dm_control.suite.wrappers.pixels import Wrapper

    ours = split_options(options)
    env = suite.load(domain, task, task_kwargs=options)
    if pixels:
        camera = {"height": 84, "width": 84, "camera_id": 0, **(render_kwargs or {})}
        env = Wrapper(env, pixels_only=pixels is True, render_kwargs=camera)
    return adapt(env, **ours)
