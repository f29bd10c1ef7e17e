"""The specs of a run that has a dataset and no env."""

import logging
from typing import Any

import torch
from tensordict import TensorDict

from rl_buffers import datasets
from rl_buffers.datasets import Dataset
from rl_envs import Conversion, EnvSpecs
from rl_specs import Binary, Bounded, Categorical, Composite, MultiCategorical, Spec, Unbounded

from ..errors import RunError
from ..networks.kinds import is_image
from ..networks.leaves import Path

_MOST_CATEGORIES = 2**16


def specs_of_dataset(config: Any) -> EnvSpecs:
    """Those that the dataset declares, or else those that its numbers show."""
    dataset = datasets.load(config.dataset, **config.dataset_options, seed=0)
    example = dataset.sample(1)[0]
    mask = example.get("action_mask", None)
    if spaces := datasets.declared_spaces(config.dataset):
        flags = mask.to_dict() if isinstance(mask, TensorDict) else mask
        return Conversion(*spaces, {} if mask is None else {"action_mask": _arrays(flags)}).specs
    observation = example.get("observation")
    if mask is None and isinstance(observation, TensorDict) and "action_mask" in observation:
        mask, observation = observation.get("action_mask"), observation.exclude("action_mask")
        observation = (
            observation.get("observation") if set(observation.keys()) == {"observation"} else observation
        )
    state = {"observation": _observed(observation)}
    action = _taken(dataset, ("action",), example.get("action"), mask)
    if mask is not None:
        state["action_mask"] = _flags(mask)
    found = " ".join(str(action).split())
    logging.getLogger(__name__).warning(
        "Without --env, the dataset's actions show that they are %.300s.", found
    )
    return EnvSpecs(Composite(state), action)


def _arrays(value: Any) -> Any:
    return {key: _arrays(each) for key, each in value.items()} if isinstance(value, dict) else value.numpy()


def _flags(mask: Any) -> Spec:
    if isinstance(mask, TensorDict):
        return Composite({key: _flags(each) for key, each in mask.items()})
    return Binary(mask.shape, torch.bool)


def _observed(value: Any) -> Spec:
    if isinstance(value, TensorDict):
        return Composite({key: _observed(each) for key, each in value.items()})
    if value.dtype == torch.bool:
        return Binary(value.shape, torch.bool)
    if value.dtype == torch.uint8 and is_image(pixels := Bounded(0, 255, value.shape, value.dtype)):
        return pixels
    return Unbounded(value.shape, value.dtype)


def _taken(dataset: Dataset, key: Path, value: Any, mask: Any) -> Spec:
    """Real numbers lie between the lowest and the highest in the data. Whole ones are categories."""
    if isinstance(value, TensorDict):
        masks = mask if isinstance(mask, TensorDict) else {}
        return Composite({k: _taken(dataset, (*key, k), each, masks.get(k)) for k, each in value.items()})
    column = dataset.column(key)
    low, high = column.amin(0), column.amax(0)
    if column.is_floating_point():
        return Bounded(low, high, value.shape)
    start = low.clamp(max=0)
    if (counts := high - start + 1).max() > _MOST_CATEGORIES:
        raise RunError(
            f"{'/'.join(key)} has whole numbers up to {int(high.max()):,}. Say what they are with --env."
        )
    if value.ndim:
        return MultiCategorical(counts, start=start)
    return Categorical(int(counts) if mask is None else mask.numel(), start=int(start))
