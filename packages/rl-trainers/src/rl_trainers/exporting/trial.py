"""Episodes that the real policy plays, and whether an exported file acts the same in them."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_envs import Env
from rl_envs.columns import Columns, from_tensordict
from rl_envs.transforms import FrameStack, Grayscale

from ..algorithms.agent import Agent
from ..errors import RunError
from .portable import SCREENS, Portable, flat

ENVS, STEPS = 3, 50
Act = Callable[[Columns], dict[str, Tensor]]
"""From named inputs to outputs under their flat names."""


def play(agent: Agent, policy: nn.Module) -> tuple[Env, TensorDict]:
    """The env, closed by now, and a rollout."""
    with agent.task.maker(ENVS)() as env:
        if env.device.type != "cpu":
            raise RunError("Policies are exported on the CPU. Set env_device: cpu in the run's config.yaml.")
        if agent.config.preprocess == "atari":
            _show_screens(env)
        return env, env.eval().seed(0).rollout(STEPS, policy)


def _show_screens(env: Env) -> None:
    """Builds the chain of transforms again, with one more that sees the screens before they are touched."""
    chain = env.remove_transforms()
    place = max(place for place, step in enumerate(chain) if isinstance(step, Grayscale))
    env.append(*chain[:place], FrameStack(2, out=SCREENS), *chain[place:])


def compare(act: Act, portable: Portable, rollout: TensorDict) -> tuple[int, int]:
    """In how many steps `act`, with its own memory, gives the rollout's action; and of how many."""
    agreeing = []
    # In batches of other sizes than the traced one.
    for steps in (rollout[:1], rollout[1:]):
        memory = portable.example.get("memory", torch.empty(ENVS, 0))[: len(steps)]
        for step in steps.unbind(1):
            found = act(portable.inputs(step, torch.where(step["is_init"].unsqueeze(1), 0.0, memory)))
            memory = found.get("next_memory", memory)
            expected = flat({"action": portable.simulators_action(from_tensordict(step["action"]))})
            agreeing.append(torch.stack([_same(found[name], expected[name]) for name in expected]).all(0))
    return int(torch.cat(agreeing).sum()), rollout.numel()


def _same(found: Any, expected: Tensor) -> Tensor:
    close = found.isclose(expected, 1e-4, 1e-4) if expected.is_floating_point() else found == expected
    return close.reshape(len(close), -1).all(1)
