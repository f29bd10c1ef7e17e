"""`make` builds an env from an id; `wrap` adapts a simulator that already exists."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import torch

from .adapters import gymnasium as gymnasium_adapter
from .env import Env
from .errors import unknown
from .serial import Simulator, SimulatorBatch
from .transform import Transform

_OWN = {"native": "native", "probe": "probes"}


def make(
    id: str | Callable[[], Any],
    num_envs: int = 1,
    workers: int = 0,
    seed: int | None = None,
    device: torch.device | str = "cpu",
    transforms: Sequence[Transform] = (),
    *,
    threads: int = 0,
    **options: Any,
) -> Env:
    """A batch of `num_envs` environments."""
    if workers:
        raise NotImplementedError("Worker processes are not there yet.")
    prefix, _, name = id.partition("/") if isinstance(id, str) else ("", "", "")
    if prefix in _OWN:
        known = importlib.import_module(f".{_OWN[prefix]}", __package__).ENVS
        if name not in known:
            raise unknown("env", f"{prefix}/{name}", [f"{prefix}/{each}" for each in known])
        env = known[name](num_envs=num_envs, device=device, **options)
    else:
        build = (
            gymnasium_adapter.find(id, **options) if isinstance(id, str) else lambda: _adapt(id(), **options)
        )
        env = SimulatorBatch([build() for _ in range(num_envs)], threads=threads, device=device)
    return _finish(env, seed, transforms)


def wrap(
    simulator: Any,
    *,
    seed: int | None = None,
    device: torch.device | str = "cpu",
    transforms: Sequence[Transform] = (),
    **options: Any,
) -> Env:
    """Adapts a simulator, or a list of single ones."""
    if not isinstance(simulator, Env):
        singles = simulator if isinstance(simulator, list | tuple) else [simulator]
        simulator = SimulatorBatch([_adapt(single, **options) for single in singles], device=device)
    return _finish(simulator, seed, transforms)


def _adapt(simulator: Any, **options: Any) -> Simulator:
    if isinstance(simulator, Simulator):
        return simulator
    if isinstance(simulator, gymnasium.Env):
        return gymnasium_adapter.GymnasiumSimulator(simulator, **options)
    raise TypeError(f"No adapter knows a {type(simulator).__name__}.")


def _finish(env: Env, seed: int | None, transforms: Sequence[Transform]) -> Env:
    env.append(*transforms)
    return env if seed is None else env.seed(seed)
