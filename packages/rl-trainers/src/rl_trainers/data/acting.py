"""Captured acting: the policy alone, or on a `TensorEnv` whole rollouts of policy and env together."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensordict import TensorDict
from torch import nn

from rl_envs import Env, TensorEnv

from ..capture.captured import Capture
from ..capture.varying import in_python
from ..config.schedules import env_curves

MakeCapture = Callable[[str, Callable[..., Any]], Capture]
"""Takes the name of a part, and its function."""


def captured_acting(
    agent: Any, make_env: Callable[[], Env], *, reuse: bool
) -> tuple[Callable[[], Env], nn.Module]:
    """What to give a collector. With `eager` they draw the same random numbers, in plain torch.

    With `reuse`, each rollout may overwrite the one before.
    """
    config, policy, fast_path = agent.config, agent.behaviour, agent._fast_path
    if fast_path is None:
        return make_env, policy
    if fast_path.obstacle is not None:
        fast_path.elsewhere["acting"] = fast_path.obstacle
        return make_env, policy
    if config.workers:
        reason = fast_path.why_not("acting")
        fast_path.elsewhere["acting"] = reason or "captured"
        make_capture: MakeCapture = partial(_in_worker, config.device, reason)
    else:
        make_capture = partial(fast_path.capture, reuse=reuse)
    if config._env_on == config.device:
        make_env = partial(_scanning_env, make_env, make_capture, scheduled=bool(env_curves(config)))
    return make_env, _CapturedPolicy(policy, make_capture)


def _in_worker(device: str, reason: str | None, _: str, function: Callable[..., Any]) -> Capture:
    return Capture(function, device, reason=reason)


def _scanning_env(make_env: Callable[[], Env], make_capture: MakeCapture, *, scheduled: bool) -> Env:
    env = make_env()
    in_torch = isinstance(env, TensorEnv)
    if in_torch and scheduled:
        return env  # A recording holds the env's attributes, and would have to be made anew for each rollout.
    env.scan_with(lambda step: make_capture("rollout" if in_torch else "acting", step).scan, in_python)
    return env


class _CapturedPolicy(nn.Module):
    """Records in the process that it acts in."""

    def __init__(self, policy: nn.Module, make_capture: MakeCapture) -> None:
        super().__init__()
        self.policy, self._make_capture = policy, make_capture
        self._capture: Capture | None = None

    def __call__(self, state: TensorDict) -> TensorDict:
        if self._capture is None:
            self._capture = self._make_capture("acting", self.policy)
        return self._capture(state)
