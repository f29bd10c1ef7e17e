"""Where the time of collecting goes."""

import time
from collections.abc import Callable
from typing import Any

import torch

from rl_envs import Env, Inner, Transform


class _Clock(Transform):
    """Adds up the time that is spent inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = {"step": 0.0, "reset": 0.0}

    def timed(self, kind: str, device: torch.device, function: Callable[..., Any], *arguments: Any) -> Any:
        start = _now(device)
        result = function(*arguments)
        self.seconds[kind] += _now(device) - start
        return result

    def reset(self, inner: Inner, rows: torch.Tensor) -> Any:
        return self.timed("reset", rows.device, inner.reset, rows)

    def step(self, inner: Inner, inputs: Any, rows: torch.Tensor) -> Any:
        return self.timed("step", rows.device, inner.step, inputs, rows)


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def profile(env: Env, policy: Callable[[Any], Any] | None = None, steps: int = 200) -> dict[str, float]:
    """The seconds that one step of the batch spends in each part, over `steps` steps. The longest is first.

    The parts are the simulator's steps and resets, each transform, the `policy` if there is one, and the
    bookkeeping around them. The `env` drops its episodes under way.
    """
    transforms, acting = env.remove_transforms(), _Clock()
    clocks = [_Clock() for _ in range(len(transforms) + 1)]
    timed = policy and (lambda state: acting.timed("step", env.device, policy, state))
    try:
        env.append(clocks[0], *(each for pair in zip(transforms, clocks[1:], strict=True) for each in pair))
        env.rollout(2, policy)  # The first calls may compile or allocate.
        for clock in clocks:
            clock.seconds = dict.fromkeys(clock.seconds, 0.0)
        start = _now(env.device)
        env.rollout(steps, timed)
        total = _now(env.device) - start
    finally:
        env.remove_transforms()
        env.append(*transforms)
    within = [sum(clock.seconds.values()) for clock in clocks]
    parts = {f"simulator {kind}": seconds for kind, seconds in clocks[0].seconds.items()}
    for number, transform in enumerate(transforms):
        parts[f"transform {number}, {type(transform).__name__}"] = within[number + 1] - within[number]
    parts |= {"policy": acting.seconds["step"]} if policy else {}
    parts["bookkeeping"] = total - sum(parts.values())
    return {name: parts[name] / steps for name in sorted(parts, key=parts.__getitem__, reverse=True)}
