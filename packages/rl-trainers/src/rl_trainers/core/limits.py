"""Refuses a run that cannot fit in memory before it takes any, and explains what fails later all the same.

The sizes here are lower bounds, so a run that is refused could not have worked.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import psutil
import torch
from torch import nn

import rl_envs
from rl_specs import Composite

from ..errors import RunError

_IN_TRAINING = 4
"""Copies of each weight: itself, its gradient and Adam's two moments."""
_ENV_BYTES = 4096
"""Of an env that is a Python object of its own. CartPole takes that."""
_WORKER_BYTES = 100 * 2**20
_MULTIPLYING = ("critics", "samples", "horizon", "quantiles")
_SIZES = "hidden, batch_size, num_envs and rollout_steps"


def memory(device: str = "cpu") -> int:
    """The bytes that this process could ever have there."""
    if device.startswith("cuda"):
        with suppress(RuntimeError, AssertionError):  # A device that is not there is refused elsewhere.
            return torch.cuda.get_device_properties(torch.device(device).index or 0).total_memory
    limits = [psutil.virtual_memory().total]
    with suppress(AttributeError):  # Not every system has such limits.
        limits += (psutil.Process().rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA))
    return min(limit for limit in limits if limit > 0)


def _require(needed: float, what: str, device: str, settings: str) -> None:
    if needed > (room := memory(device)):
        sizes = f"at least {needed / 1e9:,.1f} GB of memory, but {device} has {room / 1e9:,.1f} GB"
        raise RunError(f"{what} would take {sizes}. Lower {settings}.")


@contextmanager
def networks_within_memory(config: Any, *, training: bool) -> Iterator[None]:
    """Around the building of an agent. Each weight is counted when it is made, before it is filled."""
    if not _is_agents(config):
        if training and hasattr(config, "_require_memory"):
            config._require_memory()
        yield
        return
    copies = _IN_TRAINING if training and config.optimizer.lower() != "sgd" else 1
    room, seen = memory(config.device) / copies, 0
    what, sizes = (
        "The networks" + " and their optimizers" * training,
        "hidden, or the other sizes of networks",
    )
    _require(copies * 4 * sum(map(math.prod, pairwise(config.hidden))), what, config.device, sizes)

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal seen
        if (
            parameter.requires_grad
            and not nn.parameter.is_lazy(parameter)
            and (seen := seen + parameter.nbytes) > room
        ):
            _require(copies * seen, what, config.device, sizes)

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def require_data_to_fit(config: Any, algorithm: nn.Module) -> None:
    """For an agent's envs, workers, rollouts and batches."""
    task = getattr(algorithm, "task", None)
    if not (hasattr(task, "observation_spec") and _is_agents(config)):
        return
    step = 2 * _bytes(task.observation_spec) + _bytes(task.action_spec) + 8  # type: ignore[union-attr]
    rollout = f"A rollout of {config.num_envs * config.rollout_steps:,} steps"
    _require(
        config.num_envs * config.rollout_steps * step, rollout, config.device, "num_envs or rollout_steps"
    )
    if config.backend != "ray":
        _require(config.workers * _WORKER_BYTES, f"{config.workers:,} workers", "cpu", "workers")
        if (
            isinstance(config.env, str)
            and not config.env.startswith(("native/", "probe/"))
            and ":" not in config.env
        ):
            _require(config.num_envs * _ENV_BYTES, f"{config.num_envs:,} envs", "cpu", "num_envs")
    if batch := getattr(config, "batch_size", 0):
        sizes = {name: size for name in _MULTIPLYING if (size := getattr(config, name, None))}
        passes = math.prod(sizes.get(name, 1) for name in ("critics", "samples", "horizon"))
        needed = batch * (step + 4 * sum(config.hidden) * passes + 4 * sizes.get("quantiles", 0) ** 2)
        _require(
            needed,
            f"A batch of {batch:,} steps",
            config.device,
            ", ".join(["batch_size", *sizes]) + " or hidden",
        )


def _is_agents(config: Any) -> bool:
    return all(
        hasattr(config, name) for name in ("hidden", "num_envs", "rollout_steps", "workers", "backend")
    )


def _bytes(spec: Any) -> int:
    if isinstance(spec, Composite):
        return sum(_bytes(each) for _, each in spec.items())
    return max(math.prod(spec.shape), 0) * getattr(spec.dtype, "itemsize", 0)


@contextmanager
def one_line_errors(config: Any = None) -> Iterator[None]:
    """What an env does against its interface, and a lack of memory, are no faults of the program."""
    try:
        yield
    except (rl_envs.EnvError, rl_envs.WorkerError) as error:
        raise RunError(str(error)) from error
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        signs = (
            "can't allocate memory",
            "not enough memory",
            "std::bad_alloc",
            "size calculation overflowed",
        )
        if not (
            isinstance(error, MemoryError | torch.OutOfMemoryError) or any(s in str(error) for s in signs)
        ):
            raise
        details = " ".join(str(error).rpartition("DefaultCPUAllocator: ")[2].split())
        details = f" ({details:.200})" if details else ""
        advice = getattr(config, "_saving_memory", f"Lower sizes such as {_SIZES}.")
        raise RunError(f"The run needs more memory than there is{details}. {advice}") from error
