"""The env that a run trains on: how to build it, and its specs."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import rl_envs
from rl_envs import Env, transforms

from ..config import plugins
from ..errors import RunError

Preprocess = Literal["none", "atari"]
ATARI_FRAMES = 4


class Task:
    def __init__(self, env: str, options: dict[str, Any], preprocess: Preprocess, device: str) -> None:
        self.name = env
        self.frames = ATARI_FRAMES if preprocess == "atari" else 1
        self._make = partial(_make, env, options, preprocess, device)
        try:
            with self._make(1) as example:
                self.observation_spec, self.action_spec = example.observation_spec, example.action_spec
                self.specs, self.groups = example.specs, example.groups
        except Exception as error:
            # Simulators refuse a wrong id or option with any kind of exception.
            raise RunError(f"Cannot make the env: {error}") from error
        if self.specs.reward.shape != ():
            raise RunError(f"{env} has several objectives, but the algorithms take one reward a step.")
        self.check_agents()

    def check_agents(self) -> None:
        """Raises unless the env has as many agents as the algorithm takes."""
        if self.groups or "player" in self.specs.state:
            raise RunError(f"{self.name} has several agents, but this algorithm has one. Try ippo or idqn.")

    def maker(self, num_envs: int) -> Callable[[], Env]:
        """A function that a worker can call to build its envs."""
        return partial(self._make, num_envs)


def _make(env: str, options: dict[str, Any], preprocess: Preprocess, device: str, num_envs: int) -> Env:
    steps: Any = ()
    if preprocess == "atari":
        # Rewards stay as they are, so that returns are the game's score. `reward_clip` is for learning.
        steps = transforms.atari(frames=ATARI_FRAMES, sign_rewards=False)
        options = {"frameskip": 1, "obs_type": "grayscale"} | options
    task = _own(env) if ":" in env else env
    if not isinstance(task, str) and not (isinstance(task, type) and issubclass(task, Env)):
        if "num_envs" in inspect.signature(task).parameters:
            return rl_envs.wrap(task(num_envs=num_envs, **options), device=device, transforms=steps)
        task, options = partial(task, **options), {}
    return rl_envs.make(task, num_envs=num_envs, device=device, transforms=steps, **options)


def _own(env: str) -> Any:
    """The factory `module:name`; or for Gymnasium's `module:Name-v0`, the id that the module registers."""
    module, _, name = env.rpartition(":")
    if name.isidentifier():
        return plugins.load(env)
    plugins.load(f"{module}:")
    return name
