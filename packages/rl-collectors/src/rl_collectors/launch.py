"""Turns a collector's arguments into a backend and a recipe for each worker."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from rl_envs import Env
from torch import nn

from .backends.distributed import DistributedBackend
from .backends.process import ProcessBackend
from .backends.ray import RayBackend
from .protocol import Backend, Policy
from .weights import Packed
from .worker import Setup, Worker, device_of

Device = torch.device | str | None
BACKENDS: dict[str, Callable[[], Backend]] = {
    "process": ProcessBackend,
    "ray": RayBackend,
    "distributed": DistributedBackend,
}


def require_at_least(minimum: int, **counts: Any) -> None:
    """Each value must be None or a whole number."""
    for name, value in counts.items():
        if value is not None and not (isinstance(value, Real) and value % 1 == 0 and not value < minimum):
            raise ValueError(f"{name} must be a whole number of at least {minimum}, but is {value!r}.")


def backend_named(backend: str | Backend) -> Backend:
    if not isinstance(backend, str):
        return backend
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, but is {backend!r}.")
    return BACKENDS[backend]()


def per_worker(name: str, value: Any, size: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * size
    if len(value) != size:
        raise ValueError(f"{name} has {len(value)} entries, but there are {size} workers.")
    return list(value)


def acting_policy(
    policy: Policy | None,
    make_policy: Callable[[], Policy] | None,
    devices: Sequence[Device],
    *,
    remote: bool,
) -> tuple[Callable[[], Policy | None], bool]:
    """A function that gives a worker its policy, and whether that is the learner's very own."""
    if policy is not None and not callable(policy):
        raise TypeError(f"policy must be callable or None, but is {policy!r}.")
    if make_policy is not None:
        if policy is not None and not isinstance(policy, nn.Module):
            raise TypeError("With make_policy, policy supplies the weights and must be an nn.Module.")
        return make_policy, False
    home = device_of(policy)
    if isinstance(policy, nn.Module) and home and any(d and torch.device(d) != home for d in devices):
        # By way of the CPU: a worker may not have the learner's device.
        acting = copy.deepcopy(policy).cpu()
        return lambda: acting, False
    return lambda: policy, not remote


def builder(
    make_envs: Sequence[Callable[[], Env]],
    make_policy: Callable[[], Policy | None],
    devices: Sequence[Device],
    seed: int | None,
    remote: bool,
) -> Callable[[int, int], Callable[[], Worker]]:
    """Maps a worker's number and its count of restarts to the function that builds it."""
    for make_env in make_envs:
        if not callable(make_env):
            raise TypeError(
                f"make_env must be a function that returns an env, but is a {type(make_env).__name__}. "
                'For example: lambda: rl_envs.make("CartPole-v1", num_envs=8)'
            )
    if remote:
        # Packed now, so that what cannot be sent fails before anything is launched.
        make_envs, make_policy = [Packed(make_env) for make_env in make_envs], Packed(make_policy)
        if seed is None:  # Else workers whose make_env names a seed would all play the same episodes.
            seed = int(torch.randint(2**62, ()))

    def build(worker: int, restarts: int) -> Callable[[], Worker]:
        seeds = None if seed is None else (worker, restarts, int(seed))
        return partial(Worker, Setup(make_envs[worker], make_policy, devices[worker], seeds, remote))

    return build
