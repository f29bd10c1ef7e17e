"""Converts values between Gymnasium's spaces and columns, with the conversion chosen once per space."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl_specs import Binary, Composite, Spec, from_gymnasium

Converter = Callable[[Any], Any]
_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def _same(value: Any) -> Any:
    return value


def _parts(space: spaces.Space) -> dict[Any, spaces.Space] | None:
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def _start(space: spaces.Space) -> Any:
    """The first category's number, or None where categories start at 0 anyway."""
    start = getattr(space, "start", 0)
    return start if np.any(start) else None


def spec_of(space: spaces.Space) -> Spec:
    """The spec of a space, in float32 where the simulator computes in float64."""
    if (parts := _parts(space)) is not None:
        specs = {key: spec_of(part) for key, part in parts.items()}
        return Composite(list(specs.values()) if isinstance(space, spaces.Tuple) else specs)
    if not isinstance(space, _NUMERIC):
        raise ValueError(
            f"No tensor of fixed shape holds {space}. Convert or drop it in a Gymnasium wrapper."
        )
    spec = from_gymnasium(space)
    return spec.to(torch.float32) if spec.dtype == torch.float64 else spec


def encoder(space: spaces.Space) -> Converter:
    """From a value of `space`, or a batch of them, to columns: tuples become dicts and categories 0-based."""
    if (parts := _parts(space)) is not None:
        encoders = [(key, str(key), encoder(part)) for key, part in parts.items()]
        return lambda value: {name: encode(value[key]) for key, name, encode in encoders}
    start = _start(space)
    return _same if start is None else lambda value: value - start


def decoder(space: spaces.Space, *, batched: bool = False) -> Converter:
    """The inverse of `encoder`. It copies, since simulators keep actions and clip them in place."""
    if (parts := _parts(space)) is not None:
        decoders = [(key, str(key), decoder(part, batched=batched)) for key, part in parts.items()]
        if isinstance(space, spaces.Tuple):
            return lambda value: tuple(decode(value[name]) for _, name, decode in decoders)
        return lambda value: {key: decode(value[name]) for key, name, decode in decoders}
    start, dtype = _start(space), space.dtype
    if isinstance(space, spaces.Discrete) and not batched:
        return int if start is None else lambda value: int(value + start)
    return lambda value: np.array(value if start is None else value + start, dtype)


def mask_spec(space: spaces.Space) -> Spec:
    """The spec of an action mask for `space`."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        size = space.n if isinstance(space, spaces.Discrete) else space.nvec.sum()
        return flags(int(size))
    raise ValueError(f"An action mask needs a Discrete or MultiDiscrete action space, not {space}.")


def flat_mask(mask: Any) -> Any:
    """Gymnasium gives a MultiDiscrete mask as one array per component."""
    return np.concatenate(mask, -1) if isinstance(mask, tuple) else mask


def flags(*shape: int) -> Spec:
    return Binary(shape, dtype=torch.bool)


class StateReader:
    """Builds a state from an observation and an info dict, lifting an action mask out of either."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, info: dict) -> None:
        parts = _parts(observation_space) or {}
        self._mask_in_observation = "action_mask" in parts and len(parts) > 1
        self._mask_in_info = "action_mask" in info and not self._mask_in_observation
        self._sole_key = None
        if self._mask_in_observation:
            del parts["action_mask"]
            observation_space = spaces.Dict(parts)
            if list(parts) == ["observation"]:
                self._sole_key, observation_space = "observation", parts["observation"]
        self._encode = encoder(observation_space)
        entries = {"observation": spec_of(observation_space)}
        if self._mask_in_observation or self._mask_in_info:
            entries["action_mask"] = mask_spec(action_space)
            self._all_legal = np.ones(tuple(entries["action_mask"].shape), bool)
        self.spec = Composite(entries)

    def __call__(self, observation: Any, info: dict) -> dict[str, Any]:
        state = {"observation": self._encode(observation[self._sole_key] if self._sole_key else observation)}
        if self._mask_in_observation:
            state["action_mask"] = flat_mask(observation["action_mask"])
        elif self._mask_in_info:
            # Some envs give no mask with their final observation.
            state["action_mask"] = flat_mask(info.get("action_mask", self._all_legal))
        return state
