"""Settings that follow from those given: from an env that is an object, and from the run of a warm start.

They beat the preset and the defaults, and lose to whatever is given.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..errors import CannotMake, RunError
from .objects import Label, is_label, labelled, run_path

_ENV = ("env", "env_options", "wrappers")
_POLICY = (
    *("network_version", "observation_keys", "encode_as"),
    *("preprocess", "transforms", "critic_only", "normalize_observations", "hidden", "activation"),
    *("images", "channels", "kernels", "strides", "resnet_blocks", "image_features"),
    *("encoder", "encoder_options", "latent_size", "simba_blocks", "memory", "memory_size", "memory_layers"),
    *("shared_trunk", "share_weights", "agent_ids", "dueling"),
)
_OF_ONE_ALGORITHM = (
    *("noisy", "atoms", "v_min", "v_max", "quantiles", "critics", "critic_norm", "centralized"),
    *("sde", "groups", "classes", "bins", "bin_limit", "mixer_size", "mixer_hidden"),
)


def implied(
    algorithm: str, config_type: Any, given: Mapping[str, Any], read: Callable[[Path], dict[str, Any]]
) -> dict[str, Any]:
    """`read` gives the settings in a file."""
    known = {field.name for field in dataclasses.fields(config_type)}
    found: dict[str, Any] = {}
    if "init_from" in known and isinstance(run := run_path(given.get("init_from")), str):
        found |= _inherited(algorithm, read(locate(run)[0] / "config.yaml"), given)
    if "num_envs" in known and isinstance(env := labelled(given.get("env"), "env"), Label):
        found |= _fitted_to(env.value, given, given.get("workers", getattr(config_type, "workers", 0)))
    return {name: value for name, value in found.items() if name in known}


def locate(init_from: str) -> tuple[Path, str | None]:
    """The run, and the checkpoint if the path leads on to one: `RUN/checkpoint/best` or a step's."""
    path, checkpoint = Path(init_from), None
    if path.parent.name == "checkpoint" and not (path / "config.yaml").exists():
        path, checkpoint = path.parents[1], path.name.removesuffix(".safetensors")
    if not (path / "config.yaml").is_file():
        raise RunError(f"init_from is {init_from}, which is not a run folder: it has no config.yaml.")
    return path, checkpoint


def _inherited(algorithm: str, earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Weights mean the same only in networks of the same shape, and algorithms' defaults differ."""
    names = [*_POLICY, *_ENV * ("env" not in given), *_OF_ONE_ALGORITHM * (earlier["algorithm"] == algorithm)]
    names += ["sequence_length"] * (earlier.get("memory") == "transformer")
    found = {name: earlier[name] for name in names if earlier.get(name) is not None and name not in given}
    if "encoder" in given and str(labelled(given["encoder"], "encoder")) != earlier.get("encoder"):
        found.pop("encoder_options", None)
    for name, value in found.items():
        if is_label(labelled(value, name)) and isinstance(value, str):
            raise RunError(f"The {name} of the run in init_from was a Python object. Give {name} again.")
    return found


def batch_size(env: Any) -> int | None:
    """How many envs an object steps at once, or None if it is a single one."""
    if isinstance(env, list | tuple):
        return len(env)
    return getattr(getattr(env, "unwrapped", env), "num_envs", None)


def _fitted_to(env: Any, given: Mapping[str, Any], workers: Any) -> dict[str, Any]:
    if callable(env):
        if "num_envs" in given or isinstance(env, type) or "num_envs" in inspect.signature(env).parameters:
            return {}
        size = _size_made(env, given.get("env_options", {}))
        return {"num_envs": size * max(workers, 1)} if size and isinstance(workers, int) else {}
    size, instead = batch_size(env) or 1, "Give a function that makes the env instead."
    if given.get("num_envs", size) != size:
        raise RunError(f"num_envs is {given['num_envs']}, but the env that was given has {size}. {instead}")
    if given.get("workers"):
        raise RunError(f"Workers need envs of their own, but env exists in this process. {instead}")
    if given.get("env_options"):
        raise RunError(f"env_options cannot change an env that exists already. {instead}")
    return {"num_envs": size, "workers": 0, "sync": True}


def _size_made(function: Callable[..., Any], options: Any) -> int | None:
    try:
        example = function(**options)
    except Exception as error:
        # The user's code may fail with any kind of exception.
        raise CannotMake(f"Cannot make the env: {error}") from error
    size = batch_size(example)
    for each in example if isinstance(example, list | tuple) else [example]:
        if hasattr(each, "close"):
            each.close()
    return size
