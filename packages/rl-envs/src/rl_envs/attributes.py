"""Attributes of a simulator that may lie under wrappers, and putting wrappers on one."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import torch

from .errors import EnvError, unknown

Wrapper = str | Callable[..., Any]
Wrappers = Sequence[Wrapper | Mapping[Wrapper, Mapping[str, Any] | None]]
_ABSENT = object()


def layers(simulator: Any) -> Iterator[Any]:
    """The simulator and all that it wraps, the outermost first."""
    seen: set[int] = set()
    while simulator is not None and id(simulator) not in seen:
        seen.add(id(simulator))
        yield simulator
        own = getattr(simulator, "__dict__", {})
        simulator = next((own[name] for name in ("env", "aec_env", "_env") if name in own), None)


def holder(simulator: Any, name: str) -> Any:
    """The outermost layer that has the attribute itself, and does not just forward it; or None."""
    having = (x for x in layers(simulator) if inspect.getattr_static(x, name, _ABSENT) is not _ABSENT)
    return next(having, None)


def assign(simulator: Any, name: str, value: Any) -> None:
    """Sets an attribute that exists: a new one would change nothing, in silence."""
    if (layer := holder(simulator, name)) is None:
        known = {key for x in layers(simulator) for key in dir(x) if not key.startswith("_")}
        raise EnvError(str(unknown("env attribute", name, known)))
    old = getattr(layer, name, None)
    if inspect.isroutine(old) and not callable(value):
        raise EnvError(f"The env's {name} is a method, so it cannot be set to {value!r}.")
    if isinstance(old, torch.Tensor) and isinstance(value, int | float):
        value = torch.full_like(old, value)
    try:
        setattr(layer, name, value)
    except AttributeError as error:
        raise EnvError(f"The env's {name} cannot be set: {error}.") from None


def wrapped(simulator: Any, wrappers: Wrappers) -> Any:
    """The simulator inside `wrappers`, the first innermost. It is closed if one of them fails."""
    try:
        for item in wrappers:
            for wrapper, options in item.items() if isinstance(item, Mapping) else [(item, None)]:
                build = _named(wrapper, simulator) if isinstance(wrapper, str) else wrapper
                if (outer := build(simulator, **(options or {}))) is None:
                    raise TypeError(f"The wrapper {wrapper} must return the wrapped env, but gave None.")
                simulator = outer
    except BaseException:
        getattr(simulator, "close", lambda: None)()
        raise
    return simulator


def _named(name: str, simulator: Any) -> Callable[..., Any]:
    vector = isinstance(simulator, gymnasium.vector.VectorEnv)
    if not vector and not isinstance(simulator, gymnasium.Env):
        raise ValueError(f"{name!r} names a Gymnasium wrapper, but the env is a {type(simulator).__name__}.")
    module = gymnasium.wrappers.vector if vector else gymnasium.wrappers
    if name not in (known := [each for each in module.__all__ if each != "vector"]):
        raise unknown("vector wrapper" if vector else "wrapper", name, known)
    return getattr(module, name)
