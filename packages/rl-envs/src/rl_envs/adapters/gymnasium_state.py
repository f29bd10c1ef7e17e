"""Saves a Gymnasium env without pickle, for the families whose whole state is known to be plain data."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import wrappers

_ALE, _MUJOCO = "ale_py.env", "gymnasium.envs.mujoco."
_FAMILIES = ("gymnasium.envs.classic_control.", "gymnasium.envs.toy_text.", _MUJOCO, _ALE)
_WRAPPERS = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.AddRenderObservation,
)
# Ant, Humanoid and the arms read positions from before the step, which no forward pass reproduces.
_MUJOCO_DERIVED = ("xpos", "xipos")


class _NotPlain(Exception):
    """A value, such as a renderer or a transition table, that is no part of an episode's state."""


def restorable(env: gymnasium.Env) -> bool:
    """An env or wrapper of another kind qualifies by having `state_dict` and `load_state_dict`."""
    return all(
        _saves_itself(layer) or type(layer) in _WRAPPERS or type(layer).__module__.startswith(_FAMILIES)
        for layer in _layers(env)
    )


def save(env: gymnasium.Env) -> dict[str, Any]:
    base: Any = env.unwrapped
    saved = {
        "layers": [
            layer.state_dict() if _saves_itself(layer) else _attributes(layer) for layer in _layers(env)
        ],
        "random": base.np_random.bit_generator.state,
    }
    if _belongs(base, _MUJOCO):
        saved["physics"] = save_physics(base.model, base.data)
    elif _belongs(base, _ALE):
        emulator = bytearray(base.clone_state(include_rng=True).serialize())
        saved["emulator"] = torch.frombuffer(emulator, dtype=torch.uint8)
    return saved


def load(env: gymnasium.Env, saved: dict[str, Any]) -> None:
    base: Any = env.unwrapped
    for layer, state in zip(_layers(env), saved["layers"], strict=True):
        if _saves_itself(layer):
            layer.load_state_dict(state)
        else:
            vars(layer).update({name: _decode(value) for name, value in state.items()})
    base.np_random.bit_generator.state = saved["random"]
    if _belongs(base, _MUJOCO):
        load_physics(base.model, base.data, saved["physics"])
    elif _belongs(base, _ALE):
        from ale_py import ALEState

        base.restore_state(ALEState(saved["emulator"].numpy().tobytes()))


def save_physics(model: Any, data: Any) -> dict[str, torch.Tensor]:
    import mujoco

    everything = mujoco.mjtState.mjSTATE_INTEGRATION
    state = np.empty(mujoco.mj_stateSize(model, everything))
    mujoco.mj_getState(model, data, state, everything)
    return {"state": torch.tensor(state)} | {
        name: torch.tensor(getattr(data, name)) for name in _MUJOCO_DERIVED
    }


def load_physics(model: Any, data: Any, saved: dict[str, torch.Tensor]) -> None:
    import mujoco

    mujoco.mj_setState(model, data, saved["state"].numpy(), mujoco.mjtState.mjSTATE_INTEGRATION)
    for name in _MUJOCO_DERIVED:
        getattr(data, name)[:] = saved[name].numpy()


def _layers(env: Any) -> Iterator[Any]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


def _saves_itself(layer: Any) -> bool:
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def _belongs(env: Any, family: str) -> bool:
    return type(env).__module__.startswith(family)


def _attributes(layer: Any) -> dict[str, Any]:
    saved = {}
    for name, value in vars(layer).items():
        if "render" not in name and name != "_cached_spec":
            try:
                saved[name] = _encode(value)
            except _NotPlain:
                continue
    return saved


def _encode(value: Any) -> Any:
    """Keeps each value's exact type: a float32 that came back as a float would change later arithmetic."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biuf":
            raise _NotPlain
        return {"array" if isinstance(value, np.ndarray) else "scalar": torch.tensor(np.array(value))}
    if type(value) is float:
        return {"float": repr(value)}  # JSON has no infinity.
    if type(value) in (list, tuple):
        return {type(value).__name__: [_encode(item) for item in value]}
    if value is None or type(value) in (bool, int, str):
        return value
    raise _NotPlain


def _decode(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    ((kind, value),) = saved.items()
    if kind in ("array", "scalar"):
        return value.numpy().copy() if kind == "array" else value.numpy()[()]
    if kind == "float":
        return float(value)
    return (tuple if kind == "tuple" else list)(_decode(item) for item in value)
