"""Gymnasium's spaces as the common language of the adapters: their specs, and conversions of their values.

Each conversion is chosen once per space, so that a step does not inspect types.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl_specs import Composite, Spec, from_gymnasium

from ..columns import Columns
from ..specs import flags

Converter = Callable[[Any], Any]
_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def modern(space: Any) -> spaces.Space:
    """The Gymnasium space for one of the old `gym` package, which several simulators still use."""
    if isinstance(space, spaces.Space):
        return space
    if hasattr(space, "low"):
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    if type(space).__name__ == "MultiBinary":
        return spaces.MultiBinary(space.n)
    if hasattr(space, "n"):
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if isinstance(parts := getattr(space, "spaces", None), Mapping):
        return spaces.Dict([(key, modern(part)) for key, part in parts.items()])
    if parts is not None:
        return spaces.Tuple([modern(part) for part in parts])
    raise ValueError(f"Gymnasium has no space like {space}.")


def spec_of(space: spaces.Space) -> Spec:
    """The spec of a space, in float32 where the simulator computes in float64."""
    if (parts := _parts(space)) is not None:
        specs = {key: spec_of(part) for key, part in parts.items()}
        return Composite(list(specs.values()) if isinstance(space, spaces.Tuple) else specs)
    if not isinstance(space, _NUMERIC):
        raise ValueError(f"No tensor of fixed shape holds {space}. Convert or drop it in a wrapper.")
    spec = from_gymnasium(space)
    return spec.to(torch.float32) if spec.dtype == torch.float64 else spec


def encoder(space: spaces.Space) -> Converter:
    """From a value of `space`, or a batch of them, to columns: tuples become dicts and categories 0-based."""
    if (parts := _parts(space)) is not None:
        encoders = [(key, str(key), encoder(part)) for key, part in parts.items()]
        return lambda value: {name: encode(value[key]) for key, name, encode in encoders}
    start = _start(space)
    return (lambda value: value) if start is None else lambda value: value - start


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


def mask_size(space: spaces.Space) -> int:
    """The length of an action mask for `space`, or 0 if it takes none."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    return int(space.nvec.sum()) if isinstance(space, spaces.MultiDiscrete) else 0


class StateReader:
    """Builds a state from an observation and an info dict, lifting an action mask out of either.

    `info` is a sample, which shows whether the simulator gives a mask there.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, info: Mapping) -> None:
        parts, size = _parts(observation_space) or {}, mask_size(action_space)
        self._mask_in_observation = bool(size) and "action_mask" in parts and len(parts) > 1
        self._masked = self._mask_in_observation or (bool(size) and "action_mask" in info)
        self._all_legal = np.ones(size, bool)
        if self._mask_in_observation:
            del parts["action_mask"]
            observation_space = spaces.Dict(list(parts.items()))
        self.encode = encoder(observation_space)
        if self._mask_in_observation and list(parts) == ["observation"]:
            observation_space, encode = parts["observation"], self.encode
            self.encode = lambda value: encode(value)["observation"]
        mask = {"action_mask": flags(size)} if self._masked else {}
        self.spec = Composite({"observation": spec_of(observation_space), **mask})

    def __call__(self, observation: Any, info: Mapping) -> Columns:
        state = {"observation": self.encode(observation)}
        if self._masked:
            mask = (observation if self._mask_in_observation else info).get("action_mask", self._all_legal)
            # Gymnasium gives a MultiDiscrete mask as one array per component.
            state["action_mask"] = legal(np.concatenate(mask, -1) if isinstance(mask, tuple) else mask)
        return state


def legal(mask: Any) -> np.ndarray:
    """A bool mask. One that allows nothing, as at the end of a game, allows all: softmax would give NaN."""
    mask = np.asarray(mask, bool)
    return mask | ~mask.any(-1, keepdims=True)


def _parts(space: spaces.Space) -> dict[Any, spaces.Space] | None:
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def _start(space: spaces.Space) -> Any:
    """The first category's number, or None where categories start at 0 anyway."""
    start = getattr(space, "start", 0)
    return start if np.any(start) else None
