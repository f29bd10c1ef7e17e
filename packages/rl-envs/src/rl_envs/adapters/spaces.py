"""Gymnasium's spaces as the common language of the adapters: their specs, and the way out for actions.

Each conversion is chosen once per space, so that a step does not inspect types.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_specs import Composite, Spec, from_gymnasium

from ..errors import EnvError

Converter = Callable[[Any], Any]
NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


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
    raise EnvError(f"The env declares {one_line(space)} as a space, but Gymnasium has none like it.")


def one_line(space: Any) -> str:
    return " ".join(str(space).split())[:300]


def parts_of(space: spaces.Space) -> dict[Any, spaces.Space] | None:
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def joined(space: spaces.Space, specs: Mapping[Any, Spec]) -> Composite:
    """The spec of a Dict or a Tuple, from those of its parts."""
    if isinstance(space, spaces.Tuple) and len(specs) == len(space):
        return Composite(list(specs.values()))
    return Composite({str(key): spec for key, spec in specs.items()})


def spec_of(space: spaces.Space, *, action: bool = False) -> Spec:
    """The spec of a space of numbers, in float32 where the simulator computes in float64.

    The bounds of an `action` are rounded inward, so that all that the spec holds lies in the space.
    """
    if (parts := parts_of(space)) is not None:
        return joined(space, {key: spec_of(part, action=action) for key, part in parts.items()})
    if not isinstance(space, NUMERIC):
        raise EnvError(f"No tensor of fixed shape holds {one_line(space)}. Convert or drop it in a wrapper.")
    if isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.dtype.itemsize > 4:
        return from_gymnasium(_in_float32(space, inward=action))
    return from_gymnasium(_for_torch(space))


def _for_torch(space: Any) -> spaces.Space:
    """The space in int64 if it is in uint64, whose values torch cannot order."""
    if space.dtype != np.uint64:
        return space
    if isinstance(space, spaces.Box):
        low, high = (np.minimum(x, np.uint64(2**63 - 1)).astype(np.int64) for x in (space.low, space.high))
        return spaces.Box(low, high, space.shape, np.int64)
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(int(space.n), start=int(space.start))
    return spaces.MultiDiscrete(space.nvec, start=space.start)


def _in_float32(box: spaces.Box, *, inward: bool) -> spaces.Box:
    with np.errstate(over="ignore"):
        low, high = box.low.astype(np.float32), box.high.astype(np.float32)
    if inward:
        above = np.where(np.isfinite(low) & (low < box.low), np.nextafter(low, np.float32(np.inf)), low)
        below = np.where(np.isfinite(high) & (high > box.high), np.nextafter(high, np.float32(-np.inf)), high)
        low, high = np.where(above <= below, above, low), np.where(above <= below, below, high)
    return spaces.Box(low, high, box.shape, np.float32)


def decoder(space: spaces.Space, *, batched: bool = False, action: bool = False) -> Converter:
    """From columns to a value of `space`. It copies, since simulators keep actions and clip them in place."""
    if (parts := parts_of(space)) is not None:
        decoders = [(k, str(k), decoder(part, batched=batched, action=action)) for k, part in parts.items()]
        if isinstance(space, spaces.Tuple):
            return lambda value: tuple(decode(value[name]) for _, name, decode in decoders)
        return lambda value: {key: decode(value[name]) for key, name, decode in decoders}
    if not isinstance(space, NUMERIC):
        return _strings if batched else _string
    start, dtype = start_of(space), space.dtype
    if isinstance(space, spaces.Discrete) and not batched:
        whole: Any = int if dtype == np.int64 else np.dtype(dtype).type
        return whole if start is None else lambda value: whole(value + start)
    if action and isinstance(space, spaces.Box) and _spec_is_wider(space):
        low, high = space.low, space.high
        return lambda value: np.asarray(np.minimum(np.maximum(value, low), high), dtype)
    return lambda value: np.array(value if start is None else value + start, dtype)


def _string(data: np.ndarray) -> str:
    return data.tobytes().rstrip(b"\0").decode(errors="ignore")


def _strings(rows: np.ndarray) -> tuple[str, ...]:
    return tuple(map(_string, rows))


def _spec_is_wider(box: spaces.Box) -> bool:
    """Whether it is so narrow that no float32 lies inside."""
    if box.dtype.kind != "f" or box.dtype.itemsize <= 4:
        return False
    rounded = _in_float32(box, inward=True)
    outside = (
        (rounded.low < box.low) & np.isfinite(rounded.low),
        (rounded.high > box.high) & np.isfinite(rounded.high),
    )
    return bool(np.any(outside))


def start_of(space: spaces.Space) -> Any:
    """The first category's number, or None where categories start at 0 anyway."""
    start = getattr(space, "start", 0)
    return np.asarray(start, np.int64) if np.any(start) else None
