"""`make` builds an env from an id; `wrap` adapts a simulator that already exists."""

import importlib
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import gymnasium
import torch

from .adapters import (
    dm_env,
    envpool,
    gymnax,
    isaac,
    jax,
    openspiel,
    pettingzoo,
    pettingzoo_turns,
    playground,
    smac,
    unity,
    vmas,
)
from .adapters import gymnasium as gymnasium_adapter
from .adapters.gymnasium import GymnasiumSimulator, OldGym
from .adapters.gymnasium_vector import GymnasiumVector
from .adapters.stable_baselines import StableBaselines
from .attributes import Wrappers, wrapped
from .env import Env
from .errors import comes_from, unknown
from .parallel import WorkerBatch
from .serial import Simulator, SimulatorBatch
from .tasks import FittedSimulator, common_specs
from .transform import Transform

Task = str | Callable[..., Any]


def _find_own(prefix: str, module: str, name: str, **options: Any) -> Callable[..., Env]:
    known = importlib.import_module(module, __package__).ENVS
    if name not in known:
        raise unknown("env", f"{prefix}/{name}", [f"{prefix}/{each}" for each in known])
    return partial(known[name], **options)


# What each prefix of an id is looked up with. The first kind gives a function of `num_envs` and `device`
# that builds a batch, the second a function that builds one simulator.
_BATCHED: dict[str, Callable[..., Callable[..., Env]]] = {
    "native": partial(_find_own, "native", ".native"),
    "probe": partial(_find_own, "probe", ".probes"),
    "envpool": envpool.find,
    "vmas": vmas.find,
    "brax": jax.find_brax,
    "jumanji": jax.find_jumanji,
    "gymnax": gymnax.find,
    "playground": playground.find,
}
_SINGLE: dict[str, Callable[..., Callable[[], Simulator]]] = {
    "dm_control": dm_env.find,
    "pettingzoo": pettingzoo.find,
    "openspiel": openspiel.find,
}


def make(
    id: Task | Sequence[Task],
    num_envs: int | None = None,
    *,
    workers: int = 0,
    seed: int | None = None,
    device: torch.device | str = "cpu",
    transforms: Sequence[Transform] = (),
    threads: int = 0,
    worker_timeout: float | None = 120.0,
    wrappers: Wrappers = (),
    **options: Any,
) -> Env:
    """A batch of `num_envs` environments, by default one. Other options go to the simulator.

    `id` is a Gymnasium id, a prefixed one such as `native/CartPole-v1`, a function that returns one
    simulator, or a subclass of `Env`. A list mixes tasks: env `i` runs task `i % len(id)`.
    The envs run here, on `threads` threads, or spread over `workers` processes that must answer within
    `worker_timeout` seconds. `transforms` are applied to the whole batch, the first nearest the simulator.
    `wrappers` go around each simulator, the first innermost: each is the name of one of Gymnasium's, a
    function of the simulator, or `{either: options}`.
    The same `seed` gives the same episodes. Without one, they differ each time.
    """
    mixed = isinstance(id, list | tuple)
    tasks: list[Any] = list(id) if isinstance(id, list | tuple) else [id]
    num_envs = len(tasks) if num_envs is None else num_envs
    if not 1 <= len(tasks) <= num_envs:
        raise ValueError(f"num_envs must be at least {max(len(tasks), 1)}, but is {num_envs}.")
    if not 0 <= workers <= num_envs or threads < 0:
        raise ValueError(f"workers must lie between 0 and num_envs ({num_envs}), and threads not below 0.")
    timeout = _seconds(worker_timeout)
    if wrappers:
        if unable := [task for task in tasks if not _takes_wrappers(task)]:
            raise ValueError(
                f"{unable[0]} is no Gymnasium or PettingZoo env, so it takes no wrappers. See transforms."
            )
        options["wrappers"] = wrappers
    batched = [build for task in tasks if (build := _batch_builder(task, options))]
    if batched and (mixed or threads):
        raise ValueError(f"{id} has its own batching, so it takes neither other tasks nor threads.")
    if batched:
        recipe = partial(_build_batch, batched[0])
    else:
        builders = [_single_builder(task, options) for task in tasks]
        recipe = partial(_build_singles, _fitted(builders) if mixed else builders, threads)
    if workers:
        env: Env = WorkerBatch(recipe, num_envs=num_envs, workers=workers, device=device, timeout=timeout)
    else:
        env = recipe(0, num_envs, device)
    return _finish(env, seed, transforms)


def wrap(
    simulator: Any,
    *,
    seed: int | None = None,
    device: torch.device | str | None = None,
    transforms: Sequence[Transform] = (),
    wrappers: Wrappers = (),
    worker_timeout: float | None = None,
    **options: Any,
) -> Env:
    """Adapts a simulator, or a list of single ones, by the protocol it speaks. Options go to the adapter.

    Results are on `device`: by default the CPU, or the device of a simulator that holds tensors.
    `seed`, `transforms` and `wrappers` are as for `make`; a vector env takes Gymnasium's vector wrappers.
    The processes of an `AsyncVectorEnv` must answer within `worker_timeout` seconds.
    """
    timeout = _seconds(worker_timeout)
    if isinstance(simulator, list | tuple) or (adapter := _batch_adapter(simulator)) is None:
        singles = simulator if isinstance(simulator, list | tuple) else [simulator]
        if not singles:
            raise ValueError("The list of simulators is empty.")
        threads = options.pop("threads", 0)
        adapted = [_adapt_single(single, wrappers=wrappers, **options) for single in singles]
        if any(single.specs != adapted[0].specs for single in adapted):
            specs = common_specs([single.specs for single in adapted])
            adapted = [FittedSimulator(single, specs, task) for task, single in enumerate(adapted)]
        env: Env = SimulatorBatch(adapted, threads=threads, device=device or "cpu")
    else:
        if adapter is GymnasiumVector:
            simulator, options["timeout"] = wrapped(simulator, wrappers), timeout
        elif wrappers:
            raise ValueError(f"A {type(simulator).__name__} takes no wrappers. See transforms.")
        env = adapter(simulator, device=device or "cpu", **options)
    if device is not None and env.device != torch.empty(0, device=device).device:
        raise ValueError(f"This simulator's tensors are on {env.device}. Build it on {device} instead.")
    return _finish(env, seed, transforms)


def _seconds(timeout: float | None) -> float:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"worker_timeout must be above 0, or None for no limit, but is {timeout}.")
    return math.inf if timeout is None else timeout


def _takes_wrappers(task: Task) -> bool:
    if not isinstance(task, str):
        return not (isinstance(task, type) and issubclass(task, Env))
    prefix, _, name = task.partition("/")
    return not name or prefix == "pettingzoo" or prefix not in (*_BATCHED, *_SINGLE)


def _finish(env: Env, seed: int | None, transforms: Sequence[Transform]) -> Env:
    try:
        env.append(*transforms)
        return env if seed is None else env.seed(seed)
    except BaseException:
        env.close()
        raise


def _batch_builder(task: Task, options: dict[str, Any]) -> Callable[..., Env] | None:
    if not isinstance(task, str):
        return partial(task, **options) if isinstance(task, type) and issubclass(task, Env) else None
    prefix, _, name = task.partition("/")
    return _BATCHED[prefix](name, **options) if name and prefix in _BATCHED else None


def _single_builder(task: Task, options: dict[str, Any]) -> Callable[[], Simulator]:
    if callable(task):
        return lambda: _adapt_new(task(), **options)
    if not isinstance(task, str):
        raise TypeError(f"make takes an id or a function, not a {type(task).__name__}. See wrap.")
    prefix, _, name = task.partition("/")
    if name and prefix in _SINGLE:
        return _SINGLE[prefix](name, **options)
    try:
        return gymnasium_adapter.find(task, **options)
    except ValueError as error:
        if not name or prefix == "ALE":
            raise
        raise ValueError(f"{error} The prefixes are {', '.join([*_BATCHED, *_SINGLE, 'ALE'])}.") from None


def _fitted(builders: list[Callable[[], Simulator]]) -> list[Callable[[], Simulator]]:
    """Builders whose simulators share specs. One of each task is built to learn them."""
    own = []
    for build in builders:
        with closing(build()) as simulator:
            own.append(simulator.specs)
    specs = common_specs(own)
    return [lambda task=task: FittedSimulator(builders[task](), specs, task) for task in range(len(builders))]  # type: ignore[misc]


def _build_batch(build: Callable[..., Env], start: int, stop: int, device: Any = "cpu") -> Env:
    return build(num_envs=stop - start, device=device)


def _build_singles(builders: list, threads: int, start: int, stop: int, device: Any = "cpu") -> Env:
    with ExitStack() as built:
        simulators = [built.enter_context(closing(builders[i % len(builders)]())) for i in range(start, stop)]
        env = SimulatorBatch(simulators, threads=threads, device=device)
        built.pop_all()
    return env


def _has(simulator: Any, *names: str) -> bool:
    return all(hasattr(simulator, name) for name in names)


def _batch_adapter(simulator: Any) -> Callable[..., Env] | None:
    """The adapter for a simulator that is a batch or a pure function. It takes that and `device`."""
    if isinstance(simulator, Env):
        return lambda env, device: env
    if comes_from(simulator, "envpool"):
        if not isinstance(simulator, gymnasium.Env):
            raise TypeError('Make the pool with env_type="gymnasium".')
        return envpool.EnvPool
    if isinstance(simulator, gymnasium.vector.VectorEnv):
        return GymnasiumVector
    if _has(type(simulator), "step_async", "env_method", "env_is_wrapped"):
        return StableBaselines
    if isinstance(simulator, gymnasium.Env) and _has(simulator.unwrapped, "num_envs", "device", "cfg"):
        return lambda env, device, **options: isaac.IsaacLab(env, **options)
    if _has(type(simulator), "reset_done", "reset_idx"):
        return lambda task, device: isaac.IsaacGym(task)
    if _has(type(simulator), "get_steps", "set_actions"):
        return unity.Unity
    if comes_from(simulator, "vmas"):
        return lambda env, device: vmas.Vmas(env)
    if comes_from(simulator, "mujoco_playground"):
        return playground.adapt
    if comes_from(simulator, "gymnax"):
        return gymnax.adapt
    if comes_from(simulator, "brax"):
        return jax.adapt_brax
    return jax.adapt_jumanji if comes_from(simulator, "jumanji") else None


def _adapt_new(simulator: Any, **options: Any) -> Simulator:
    try:
        return _adapt_single(simulator, **options)
    except BaseException:
        with suppress(Exception):
            simulator.close()
        raise


def _adapt_single(simulator: Any, *, wrappers: Wrappers = (), **options: Any) -> Simulator:
    simulator = wrapped(simulator, wrappers)
    kind = type(simulator)
    if isinstance(simulator, Simulator):
        return simulator
    if _batch_adapter(simulator) is not None:
        raise TypeError(f"A {kind.__name__} is already a batch. Pass it to wrap by itself.")
    if isinstance(simulator, gymnasium.Env):
        return GymnasiumSimulator(simulator, **options)
    if _has(kind, "agent_iter"):
        return pettingzoo_turns.TurnSimulator(simulator, **options)
    if _has(simulator, "possible_agents", "step"):
        return pettingzoo.ParallelSimulator(simulator, **options)
    if _has(simulator, "observation_spec", "action_spec", "reward_spec"):
        return dm_env.adapt(simulator, **options)
    if _has(kind, "new_initial_state"):
        return openspiel.OpenSpielSimulator(simulator, **options)
    if _has(kind, "get_env_info", "get_avail_actions"):
        return smac.SmacSimulator(simulator, **options)
    if _has(simulator, "observation_space", "action_space", "reset", "step"):
        return GymnasiumSimulator(OldGym(simulator), **options)
    raise TypeError(f"No adapter knows the protocol of a {kind.__name__}. For an id or a function, use make.")
