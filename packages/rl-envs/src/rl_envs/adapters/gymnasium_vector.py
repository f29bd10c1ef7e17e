"""Gymnasium's vector envs in all three autoreset modes, and ALE's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rl_specs import Unbounded

from ..columns import Columns, leaves, map_leaves, put, take
from ..env import invoke
from ..seeding import derive
from ..serial import stack
from ..specs import EnvSpecs, numpy_dtypes, placeholder
from .info import InfoKeys, InfoReader
from .lockstep import LockstepEnv
from .spaces import StateReader, decoder, mask_size, spec_of


class BatchReader:
    """Reads the states of a whole batch from observations and infos in Gymnasium's vector format."""

    def __init__(self, observation_space: Any, action_space: Any, info: Mapping, fields: InfoReader) -> None:
        self._read, self._fields = StateReader(observation_space, action_space, info), fields
        self.spec = self._read.spec | fields.specs
        self._dtypes = numpy_dtypes(self.spec)
        self._zeros = placeholder(self.spec)

    def batch(self, observation: Any, info: Mapping, count: int) -> Columns:
        if getattr(info.get("action_mask"), "dtype", None) == np.dtype(object):
            # Gymnasium does not batch a mask that is a list or a tuple.
            masks = [None if mask is None else np.hstack(mask) for mask in info["action_mask"]]
            some = next(mask for mask in masks if mask is not None)
            info = {**info, "action_mask": np.stack([some if mask is None else mask for mask in masks])}
        state = {**self._read(observation, info), **self._fields(info)}
        return map_leaves(lambda like, value: _filled(like, value, count), self._zeros, state)

    def singles(self, observations: Any, infos: Any) -> Columns:
        """The states of some envs from their unbatched observations and infos."""
        pairs = zip(observations, infos, strict=True)
        return stack([{**self._read(obs, info), **self._fields(info)} for obs, info in pairs], self._dtypes)


def _filled(like: np.ndarray, value: Any, count: int) -> np.ndarray:
    """A copy, as simulators reuse their arrays. It also spreads the default of an absent field."""
    column = np.empty((count, *like.shape), like.dtype)
    column[...] = value
    return column


def row_of(info: Mapping, row: int) -> dict:
    """One env's part of a vector info, where `_key` marks the envs that gave `key`."""
    return {
        key: value[row]
        for key, value in info.items()
        if isinstance(value, np.ndarray) and (f"_{key}" not in info or info[f"_{key}"][row])
    }


def outcome(reward: Any, terminated: Any, truncated: Any) -> Columns:
    flags = {"terminated": np.array(terminated, bool), "truncated": np.array(truncated, bool)}
    return {"reward": np.array(reward, np.float32), **flags}


class GymnasiumVector(LockstepEnv):
    """Ended envs are restarted with `reset_mask`, unless the vector env does it within the same step."""

    numpy = True

    def __init__(
        self, env: VectorEnv, *, device: torch.device | str = "cpu", info_keys: InfoKeys = ()
    ) -> None:
        base = self._base = env.unwrapped
        # The attribute comes first: ALE's instances share one `metadata` dict.
        mode = getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep")
        self._mode = AutoresetMode(mode)
        self._stock = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        # Such workers reset once more on the step after an ending, whatever reset they were sent meanwhile.
        self._stubborn = self._mode is AutoresetMode.NEXT_STEP and not getattr(base, "shared_memory", True)
        if self._stubborn and env is not base:
            raise ValueError("A wrapped AsyncVectorEnv needs shared_memory=True or another autoreset_mode.")
        space = env.single_action_space
        self._first = env.reset() if mask_size(space) else None
        info = self._first[1] if self._first else {}
        fields = InfoReader(info_keys, lambda: self._sample_info(env))
        self._reader = BatchReader(env.single_observation_space, space, info, fields)
        self._decode = decoder(space, batched=True)
        self._latest: Columns = {}
        self._will_reset = np.zeros(env.num_envs, bool)
        reward = Unbounded(getattr(getattr(base, "reward_space", None), "shape", ()))
        specs = EnvSpecs(self._reader.spec, spec_of(space), reward)
        super().__init__(env, specs, num_envs=env.num_envs, device=device)

    def _sample_info(self, env: VectorEnv) -> dict:
        self._first = None
        return {**row_of(env.reset()[1], 0), **row_of(env.step(env.action_space.sample())[-1], 0)}

    def _step_all(self, action: Any) -> tuple[Columns, Columns | None]:
        observation, reward, terminated, truncated, info = self.simulator.step(self._decode(action))
        state = self._latest = self._reader.batch(observation, info, self.num_envs)
        result = outcome(reward, terminated, truncated)
        if self._stubborn:
            self._will_reset = result["terminated"] | result["truncated"]
        if self._mode is not AutoresetMode.SAME_STEP:
            return {**state, **result}, None
        ended = np.flatnonzero(result["terminated"] | result["truncated"])
        if len(ended) == 0:
            return {**state, **result}, None
        infos = [row_of(info.get("final_info", info), row) for row in ended.tolist()]
        final = self._reader.singles(info["final_obs"][ended], infos)
        return {**put(state, ended, final), **result}, state

    def _reset_rows(self, rows: np.ndarray, seeds: list[int] | None) -> Columns:
        first, self._first = self._first, None
        if self._stubborn and (due := self._will_reset[rows]).any():
            ended, rest = np.flatnonzero(due), np.flatnonzero(~due)
            state = self._step_workers(rows[ended])
            if seeds is None:
                if len(rest):
                    state = map_leaves(lambda *x: np.concatenate(x), state, self._reset_by_mask(rows[rest]))
                return take(state, np.argsort(np.concatenate([ended, rest])))
        if len(rows) < self.num_envs:
            return self._reset_by_mask(rows)
        if seeds is not None:
            # Other vector envs take one number and count up from it, so neighbouring seeds are moved apart.
            first = self.simulator.reset(seed=seeds if self._stock else derive(seeds[0]) // 2)
        observation, info = first or self.simulator.reset()
        self._latest = self._reader.batch(observation, info, self.num_envs)
        return self._latest

    def _step_workers(self, rows: np.ndarray) -> Columns:
        """Gives ended workers the extra step in which they reset, without moving the others."""
        pipes = [self._base.parent_pipes[row] for row in rows]  # type: ignore[attr-defined]
        for pipe in pipes:
            pipe.send(("step", None))
        replies = [pipe.recv() for pipe in pipes]
        self._will_reset[rows] = False
        # Gymnasium waits for one error from every env that is not listed as a success.
        successes = [success for _, success in replies] + [True] * (self.num_envs - len(rows))
        self._base._raise_if_errors(successes)  # type: ignore[attr-defined]
        return self._reader.singles([step[0] for step, _ in replies], [step[-1] for step, _ in replies])

    def _reset_by_mask(self, rows: np.ndarray) -> Columns:
        mask = put(self._never, rows, ~self._never[rows])
        base: Any = self._base
        # Gymnasium's NumPy CartPole, which `make_vec` picks by default, ignores the mask and resets all.
        kept = ("state", "steps", "prev_done") if isinstance(base, CartPoleVectorEnv) else ()
        before = {name: getattr(base, name) for name in kept}
        observation, info = self.simulator.reset(options={"reset_mask": mask})
        state = self._reader.batch(observation, info, self.num_envs)
        for name, old in before.items():
            setattr(base, name, np.where(mask, getattr(base, name), old))
        if not (self._stock or kept):
            pairs = zip(leaves(state["observation"]), leaves(self._latest["observation"]), strict=True)
            if not all(
                np.array_equal(new[~mask], old[~mask], equal_nan=True) for (_, new), (_, old) in pairs
            ):
                raise ValueError(
                    f"{type(base).__name__} ignored options['reset_mask'] and restarted running envs. "
                    "Give it same-step autoreset, or wrap a list of single envs."
                )
        self._latest = state
        return take(state, rows)

    def _call(self, name: str, args: tuple, kwargs: dict, rows: list[int]) -> list:
        if not self._stock:
            return super()._call(name, args, kwargs, rows)
        if isinstance(self._base, SyncVectorEnv):
            return [invoke(self._base.envs[row].get_wrapper_attr(name), args, kwargs) for row in rows]
        results = self._base.call(name, *args, **kwargs)  # type: ignore[attr-defined]
        return [results[row] for row in rows]

    def _render(self, rows: list[int]) -> list[Any]:
        frames = self.simulator.render() or [None] * self.num_envs
        return [frames[row] for row in rows]
