"""One env with the policy that acts in it. Every backend runs this same code."""

import math
import random
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from rl_envs import Env, EnvError, Tracker
from rl_specs import Composite, Spec

from .protocol import Policy, Reply, Request, Statistics, Tracked, Weights
from .wire import Packed, decode, encode


@dataclass(frozen=True)
class Setup:
    """All that it takes to build a worker."""

    make_env: Callable[[], Env]
    make_policy: Callable[[], Policy | None]
    policy_device: torch.device | str | None
    seed: tuple[int, ...] | None
    """The worker's number, its count of restarts and the collector's seed. None leaves the env as made."""
    remote: bool
    """Whether the worker has a process to itself, and with it the global generators."""
    track: Sequence[str] | Mapping[str, str] | None = None


class Description(NamedTuple):
    num_envs: int
    state_spec: Composite
    action_spec: Spec
    reward_spec: Spec
    statistics: Statistics


class Worker:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.version = 0
        self._stamped: tuple[weakref.ref, np.ndarray] | None = None
        self._attributes: dict[str, Any] = {}
        env_seed, action_seed, global_seed = np.random.SeedSequence(setup.seed).generate_state(3).tolist()
        if setup.remote:
            torch.set_num_threads(1)
            _seed_process(global_seed)
        self.env = setup.make_env()
        if not isinstance(self.env, Env):
            raise TypeError(
                f"make_env must return an rl_envs.Env, but returned a {type(self.env).__name__}. "
                "rl_envs.wrap(env) adapts the envs of other libraries."
            )
        self.on_cpu = self.env.device.type == "cpu"
        try:
            if setup.seed is None:
                action_seed = self.env.generator.initial_seed() + 1
            else:
                self.env.seed(env_seed)
            self.generator = torch.Generator(self.env.device).manual_seed(action_seed)
            self.use(setup.make_policy())
            self.tracker = None if setup.track is None else Tracker(self.env, setup.track)
        except BaseException:
            self.env.close()
            raise

    def use(self, policy: Policy | None) -> None:
        """Acts with `policy` from now on."""
        if isinstance(policy, nn.Module) and self.setup.policy_device is not None:
            policy.to(self.setup.policy_device)
        self.policy = policy
        device = self.setup.policy_device
        self.act = None if policy is None else across_devices(policy, self.env.device, device)

    def load(self, weights: Weights) -> None:
        if weights.data is not None:
            sent = decode(weights.data)
            if isinstance(sent, Packed):
                self.use(sent.unpack())
            elif isinstance(self.policy, nn.Module):
                self.policy.load_state_dict(sent)
            else:
                raise TypeError("make_policy must return an nn.Module, to take the policy's weights.")
        self.version = weights.version

    def describe(self) -> Description:
        env = self.env
        specs = env.specs.to(torch.device("cpu")) if self.setup.remote else env.specs
        return Description(env.num_envs, specs.state, specs.action, specs.reward, env.statistics())

    def collect(
        self, steps: int, random_steps: int, first_id: int, statistics: Statistics, attributes: dict[str, Any]
    ) -> tuple[TensorDict, Statistics, Tracked]:
        """A stamped rollout that starts from `statistics`, what it added to them, and its measures."""
        env = self.env
        if attributes:
            self._assign(attributes)
        if statistics:
            env.load_statistics(statistics)
        if not random_steps or self.act is None:
            rollout = env.rollout(steps, self.act)
        else:
            rollout = env.rollout(min(random_steps, steps), self._warm_up)
            if random_steps < steps:
                rollout = TensorDict.cat([rollout, env.rollout(steps - random_steps, self.act)], 1)
        self._stamp(rollout, first_id, steps)
        tracked = _given(ended) if self.tracker and (ended := self.tracker.take(rollout)) else {}
        if not statistics:
            return rollout, {}, tracked
        added = {name: now.cpu() - statistics[name] for name, now in env.statistics().items()}
        return rollout, added, tracked

    def _assign(self, attributes: dict[str, Any]) -> None:
        """Each value comes with the count of its assignment, so that it is set once."""
        for name, (count, value) in attributes.items():
            if self._attributes.get(name) != count:
                self.env.set(name, value)
                self._attributes[name] = count

    def on_env(self, method: str, args: tuple, kwargs: dict[str, Any], attributes: dict[str, Any]) -> Any:
        """The result of one of the env's methods, and the traceback instead if it raised in a worker."""
        try:
            self._assign(attributes)
            return getattr(self.env, method)(*args, **kwargs), None
        except Exception as error:
            if not self.setup.remote:
                raise
            return None, _told(error)

    def start_anew(self, frames: int) -> None:
        """Begins episodes that are unlike those at the start, or at any other count of frames."""
        if self.setup.seed is not None and frames:
            seeds = np.random.SeedSequence((*self.setup.seed, frames)).generate_state(3).tolist()
            self.env.seed(seeds[0])
            self.generator.manual_seed(seeds[1])
            if self.setup.remote:
                _seed_process(seeds[2])

    def _stamp(self, rollout: TensorDict, first_id: int, steps: int) -> None:
        if self._stamped is not None and self._stamped[0]() is rollout:  # The env has filled it anew.
            self._stamped[1].fill(self.version)
            return
        shape, device = (self.env.num_envs, steps), self.env.device
        if self.on_cpu:
            ids, versions = np.empty(shape, np.int64), np.empty(shape, np.int64)
            ids[:], versions[:] = _env_ids(first_id, shape[0]), self.version
            stamps = torch.from_numpy(ids), torch.from_numpy(versions)
            self._stamped = weakref.ref(rollout), versions
        else:
            # Made on the device, since a copy from the host waits for it.
            column = torch.arange(first_id, first_id + shape[0], device=device).unsqueeze(1)
            stamps = column.repeat(1, steps), torch.full(shape, self.version, device=device)
        for key, stamp in zip(("env_id", "policy_version"), stamps, strict=True):
            # `set` would check the shape, which shows in rollouts of one step.
            rollout._set_str(key, stamp, inplace=False, validated=True)

    def _warm_up(self, state: TensorDict) -> TensorDictBase:
        # The policy runs all the same, so that its memory goes on and all batches have the same keys.
        assert self.act is not None
        mask = state.get("action_mask", None)
        output = self.act(state)
        output["action"] = self.env.action_spec.rand(state.shape, generator=self.generator, mask=mask)
        if "log_prob" in output:
            # It was that of another action. NaN fails loudly where a stale number would not.
            output["log_prob"] = output["log_prob"] * torch.nan
        return output

    def statistics(self) -> Statistics:
        return self.env.statistics()

    def load_statistics(self, statistics: Statistics) -> None:
        self.env.load_statistics(statistics)

    def state_dict(self) -> dict[str, Any]:
        generators = {name: generator.get_state() for name, generator in self._generators().items()}
        tracked = self.tracker.state_dict() if self.tracker else {}
        return {"env": self.env.state_dict(), "generators": generators, "tracked": tracked}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.env.load_state_dict(saved["env"])
        self._attributes = {}
        if self.tracker:
            self.tracker.load_state_dict(saved.get("tracked", {}))
        for name, generator in self._generators().items():
            if name in saved["generators"]:  # Absent if the state was saved on another kind of device.
                generator.set_state(saved["generators"][name].cpu())

    def _generators(self) -> dict[str, torch.Generator]:
        generators = {f"warm_up_{self.env.device.type}": self.generator}
        if self.setup.remote:
            generators["cpu"] = torch.default_generator
            if torch.cuda.is_initialized():
                generators |= {f"cuda_{i}": each for i, each in enumerate(torch.cuda.default_generators)}
        return generators


def _told(error: Exception) -> str:
    """What follows the words "Worker 0 raised:". An `EnvError` says all in its one line."""
    return f" {error}" if isinstance(error, EnvError) else f"\n\n{traceback.format_exc()}"


def _seed_process(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _given(ended: Mapping[str, list[tuple[int, float]]]) -> Tracked:
    given = {name: [value for _, value in pairs if not math.isnan(value)] for name, pairs in ended.items()}
    return {name: values for name, values in given.items() if values}


@cache
def _env_ids(first: int, count: int) -> np.ndarray:
    return np.arange(first, first + count)[:, None]


def device_of(policy: Policy | None) -> torch.device | None:
    """Where a module's first parameter or buffer is. None if that cannot be told."""
    tensors = chain(policy.parameters(), policy.buffers()) if isinstance(policy, nn.Module) else ()
    return next((tensor.device for tensor in tensors), None)


def across_devices(policy: Policy, env_device: torch.device, device: torch.device | str | None) -> Policy:
    """A policy for an env on `env_device`, which computes on `device` or else where its weights are."""
    target = device_of(policy) if device is None else torch.empty(0, device=device).device
    if target is None or target == env_device:
        return policy
    return lambda state: policy(state.to(target)).to(env_device)


class Server:
    """The worker's end of the protocol."""

    def __init__(self) -> None:
        self.worker: Worker | None = None

    def handle(self, request: Request, weights: Weights | None) -> Reply:
        if request.build is not None:
            self.close()
            self.worker = request.build()
        assert self.worker is not None
        if weights is not None:
            self.worker.load(weights)
        return Reply(getattr(self.worker, request.method)(*request.args), self.worker.version)

    def answer(self, request: Request, weights: Weights | None) -> bytes:
        """`handle` for a worker in another process: the reply is encoded, and so is a failure."""
        try:
            return encode(self.handle(request, weights))
        except Exception as error:
            return encode(Reply(None, None, _told(error)))

    def close(self) -> None:
        worker, self.worker = self.worker, None
        if worker is not None:
            worker.env.close()
