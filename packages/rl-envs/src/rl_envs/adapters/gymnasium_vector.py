"""Gymnasium's vector envs in all three autoreset modes, and ALE's."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rl_specs import Composite, Unbounded

from ..attributes import holder
from ..border import STEP_GAVE, Border
from ..columns import Columns, leaves, map_leaves, put, take
from ..env import invoke
from ..errors import EnvError
from ..seeding import derive
from ..specs import EnvSpecs
from .async_workers import AsyncWorkers
from .conversion import StateReader
from .info import InfoKeys, InfoReader, row_of
from .lockstep import LockstepEnv
from .mask_places import Rows, methods_of
from .masks import has_choices
from .observations import encoding
from .protocol import old_form, reset_result, wrong_step

_GAVE = "The vector env gave"


class BatchReader:
    """Reads a whole batch from observations and infos in Gymnasium's vector format."""

    def __init__(self, read: StateReader, fields: InfoReader, reward_shape: tuple[int, ...] = ()) -> None:
        self._read, self._fields, self.decode = read, fields, read.decoder(batched=True)
        self.specs = EnvSpecs(read.specs.state | fields.specs, read.specs.action, Unbounded(reward_shape))
        self._states = Border(self.specs.state, _GAVE)
        self._ends = Border(self.specs.step.exclude(*self.specs.state), STEP_GAVE)

    def batch(self, observation: Any, info: Mapping, count: int) -> Columns:
        return self._states.batch(
            self._read.batch(observation, info) | self._fields.batch(info, count), count
        )

    def singles(self, observations: Any, infos: Any) -> Columns:
        """The states of some envs from their unbatched observations and infos."""
        pairs = zip(observations, infos, strict=True)
        return self._states.stack(
            [self._read(obs, info, ask=False) | self._fields(info) for obs, info in pairs]
        )

    def outcome(self, reward: Any, terminated: Any, truncated: Any, count: int) -> Columns:
        return self._ends.batch({"reward": reward, "terminated": terminated, "truncated": truncated}, count)


class GymnasiumVector(LockstepEnv):
    """Ended envs are restarted with `reset_mask`, unless the vector env does it within the same step."""

    numpy = True

    def __init__(
        self,
        env: VectorEnv,
        *,
        device: torch.device | str = "cpu",
        info_keys: InfoKeys = (),
        timeout: float = math.inf,
        **options: Any,
    ) -> None:
        self.simulator, base = env, env.unwrapped
        self._base: Any = base
        self._workers = AsyncWorkers(base, timeout) if isinstance(base, AsyncVectorEnv) else None
        self._latest_info: Mapping = {}
        # The attribute comes first: ALE's instances share one `metadata` dict.
        mode = getattr(base, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep")
        self._mode = AutoresetMode(mode)
        self._stock = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        # Such workers reset once more on the step after an ending, whatever reset they were sent meanwhile.
        self._stubborn = self._mode is AutoresetMode.NEXT_STEP and not getattr(base, "shared_memory", True)
        if self._stubborn and env is not base:
            raise ValueError("A wrapped AsyncVectorEnv needs shared_memory=True or another autoreset_mode.")
        space = env.single_action_space
        self._first = self._restart() if has_choices(space) else None
        infos = (
            [row_of(self._first[1], row, env.num_envs) for row in range(env.num_envs)] if self._first else []
        )
        info = {key: value for own in infos for key, value in own.items()}
        read = StateReader(env.single_observation_space, space, info, self._mask_method, **options)
        fields = InfoReader(info_keys, lambda: self._sample_info(env))
        self._reader = BatchReader(read, fields, getattr(getattr(base, "reward_space", None), "shape", ()))
        self._latest: Columns = {}
        self._will_reset = np.zeros(env.num_envs, bool)
        super().__init__(env, self._reader.specs, num_envs=env.num_envs, device=device)

    def _mask_method(self, name: str) -> Callable[[], Rows] | None:
        rows = range(self.simulator.num_envs)
        if (method := methods_of(self.simulator)(name)) is not None:
            return lambda: Rows(method())
        return (lambda: Rows(self._in_each(rows, name))) if self._stock and self._have(name, rows) else None

    def _restart(self, **options: Any) -> tuple[Any, Mapping]:
        try:
            return reset_result(self.simulator.reset(**options))
        except Exception as error:
            self._explain(error, "reset")
            raise

    def _explain(self, error: Exception, method: str) -> None:
        """Raises what is wrong with a single env, if Gymnasium stumbled over that."""
        if (
            self._workers is not None
            and isinstance(error, EOFError | ConnectionError)
            and not self._base.closed
        ):
            raise self._workers.died() from None
        if found := old_form(error, method):
            raise found from None
        if not isinstance(self._base, SyncVectorEnv) or isinstance(error, EnvError):
            return
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        ours = [i for i, frame in enumerate(frames) if frame.f_locals.get("self") is self._base]
        if ours and "concatenate" in [
            frame.f_code.co_name.strip("_").partition("_")[0] for frame in frames[ours[0] :]
        ]:
            spec, encode = encoding(self._base.single_observation_space)
            try:
                Border(Composite(observation=spec), _GAVE).stack(
                    [{"observation": encode(x)} for x in self._base._env_obs]
                )
            except EnvError as found:
                raise found from None
            raise EnvError(f"{_GAVE} an observation that its space does not hold: {error}") from None
        if ours and ours[0] == len(frames) - 1 and "sequence" in str(error):
            raise EnvError(f"The env's step gave an array as its reward or as a flag: {error}") from None

    def _sample_info(self, env: VectorEnv) -> dict:
        self._first = None
        infos = self._restart()[1], env.step(env.action_space.sample())[-1]
        return {key: value for info in infos for key, value in row_of(info, 0, env.num_envs).items()}

    def _step_all(self, action: Any) -> tuple[Columns, Columns | None]:
        try:
            step = self.simulator.step(self._reader.decode(action))
        except Exception as error:
            self._explain(error, "step")
            raise
        if not isinstance(step, tuple | list) or len(step) != 5:
            raise wrong_step(step)
        observation, reward, terminated, truncated, info = step
        self._latest_info = info
        state = self._latest = self._reader.batch(observation, info, self.num_envs)
        result = self._reader.outcome(reward, terminated, truncated, self.num_envs)
        if self._stubborn:
            self._will_reset = result["terminated"] | result["truncated"]
        if self._mode is not AutoresetMode.SAME_STEP:
            return {**state, **result}, None
        ended = np.flatnonzero(result["terminated"] | result["truncated"])
        if len(ended) == 0:
            return {**state, **result}, None
        final = self._reader.singles(info["final_obs"][ended], self._infos(ended.tolist()))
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
            first = self._restart(seed=seeds if self._stock else derive(seeds[0]) // 2)
        observation, info = first or self._restart()
        self._latest = self._reader.batch(observation, info, self.num_envs)
        return self._latest

    def _step_workers(self, rows: np.ndarray) -> Columns:
        """Gives ended workers the extra step in which they reset, without moving the others."""
        assert self._workers is not None
        self._will_reset[rows] = False
        steps = self._workers.ask(rows.tolist(), "step", None)
        return self._reader.singles([step[0] for step in steps], [step[-1] for step in steps])

    def _reset_by_mask(self, rows: np.ndarray) -> Columns:
        mask = put(self._never, rows, ~self._never[rows])
        base = self._base
        # Gymnasium's NumPy CartPole, which `make_vec` picks by default, ignores the mask and resets all.
        kept = ("state", "steps", "prev_done") if isinstance(base, CartPoleVectorEnv) else ()
        before = {name: getattr(base, name) for name in kept}
        observation, info = self._restart(options={"reset_mask": mask})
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
        if not self._have(name, rows):  # Asking all the same would end an AsyncVectorEnv's workers.
            raise AttributeError(f"The envs have no attribute {name!r}.")
        return self._in_each(rows, name, *args, **kwargs)

    def _set(self, name: str, value: Any, rows: list[int]) -> None:
        if self._stock and self._have(name, rows):
            self._in_each(rows, "set_wrapper_attr", name, value)
        else:
            super()._set(name, value, rows if holder(self.simulator, name) else list(range(self.num_envs)))

    def _have(self, name: str, rows: Sequence[int]) -> bool:
        return all(self._in_each(rows, "has_wrapper_attr", name))

    def _in_each(self, rows: Sequence[int], name: str, /, *args: Any, **kwargs: Any) -> list:
        """As `call`, for the single envs of a Sync- or AsyncVectorEnv."""
        if self._workers is not None:
            return self._workers.ask(rows, "_call", (name, args, kwargs))
        envs = self._base.envs
        return [invoke(envs[row].get_wrapper_attr(name), args, kwargs) for row in rows]

    def _infos(self, rows: list[int]) -> list[Mapping]:
        infos = [row_of(self._latest_info, row, self.num_envs) for row in rows]
        return [info.get("final_info", info) for info in infos]

    def _close(self) -> None:
        if self._workers is not None:
            self._workers.abandon_if_busy()
        super()._close()

    def _render(self, rows: list[int]) -> list[Any]:
        frames = self.simulator.render() or [None] * self.num_envs
        return [frames[row] for row in rows]
