"""Turns a collector's arguments into a backend and a recipe for each worker."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from rl_envs import Env

from .backends.distributed import DistributedBackend, Ranks
from .backends.local import LocalBackend
from .backends.process import ProcessBackend
from .backends.ray import RayActors, RayBackend
from .options import Options, require_count
from .pool import Pool
from .protocol import Backend, Policy
from .weights import WeightChannel
from .wire import Packed
from .worker import Setup, Worker, device_of

Device = torch.device | str | None
Placement = str | RayBackend | DistributedBackend
BACKENDS: dict[str, Callable[[], Backend]] = {
    "process": ProcessBackend,
    "ray": RayActors,
    "distributed": Ranks,
}


def make_pool(
    options: Options,
    backend: Placement,
    make_env: Callable[[], Env] | Sequence[Callable[[], Env]],
    policy: Policy | None,
    make_policy: Callable[[], Policy] | None,
    policy_device: Device | Sequence[Device],
    seed: int | None,
    track: Sequence[str] | Mapping[str, str] | None,
) -> Pool:
    """Checks all that can be checked without a worker. The pool is not started yet."""
    remote, seed = options.workers > 0, require_count("seed", seed, 0)
    make_envs = _per_worker("make_env", make_env, options.size)
    if not all(map(callable, make_envs)):
        raise TypeError(
            f"make_env must be a function that returns an env, but is {make_env!r}. "
            'For example: lambda: rl_envs.make("CartPole-v1", num_envs=8)'
        )
    devices = [
        each or device_of(policy) for each in _per_worker("policy_device", policy_device, options.size)
    ]
    make_acting, is_learners = _acting_policy(policy, make_policy, devices)
    if remote:
        make_envs, make_acting = [Packed(each) for each in make_envs], Packed(make_acting)
        if seed is None:  # Else workers whose make_env names a seed would all play the same episodes.
            seed = int(torch.randint(2**62, ()))

    def builder(worker: int, restarts: int) -> Callable[[], Worker]:
        seeds = None if seed is None else (worker, restarts, seed)
        return partial(Worker, Setup(make_envs[worker], make_acting, devices[worker], seeds, remote, track))

    channel = WeightChannel(policy, shared=is_learners and not remote)
    return Pool(_backend(backend, remote), options, builder, channel)


def _backend(backend: Placement, remote: bool) -> Backend:
    if isinstance(backend, str) and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, but is {backend!r}.")
    if remote:
        return BACKENDS[backend]() if isinstance(backend, str) else backend._workers
    if backend != "process":
        raise ValueError(f"The backend {backend!r} is for workers, but workers is 0.")
    return LocalBackend()


def _per_worker(name: str, value: Any, size: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * size
    if len(value) != size:
        raise ValueError(f"{name} has {len(value)} entries, but there are {size} workers.")
    return list(value)


def _acting_policy(
    policy: Policy | None, make_policy: Callable[[], Policy] | None, devices: Sequence[Any]
) -> tuple[Callable[[], Policy | None], bool]:
    """A function that gives a worker its policy, and whether it gives the learner's own."""
    if policy is not None and not callable(policy):
        raise TypeError(f"policy must be callable or None, but is {policy!r}.")
    if make_policy is not None:
        if policy is not None and not isinstance(policy, nn.Module):
            raise TypeError("With make_policy, policy supplies the weights and must be an nn.Module.")
        return make_policy, False
    home = device_of(policy)
    if isinstance(policy, nn.Module) and home and not all(_means(each, home) for each in devices):
        # By way of the CPU: a worker may not have the learner's device.
        acting = copy.deepcopy(policy).cpu()
        return lambda: acting, False
    return lambda: policy, True


def _means(name: torch.device | str, device: torch.device) -> bool:
    named = torch.device(name)
    return named.type == device.type and named.index in (None, device.index)
