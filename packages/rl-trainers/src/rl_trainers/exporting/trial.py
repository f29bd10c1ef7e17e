"""Steps that the real policy takes on random states, and whether an exported file acts the same in them.

No simulator is built: there may be none, or it may be a robot.
"""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_envs import Env, EnvSpecs
from rl_envs.columns import Columns, from_tensordict, map_leaves, put, to_tensordict

from .portable import Portable, flat

ENVS, STEPS = 3, 50
Act = Callable[[Columns], dict[str, Tensor]]
"""From named inputs to outputs under their flat names."""


class StandIn(Env):
    """Shows random members of its specs, in episodes of about ten steps."""

    def __init__(self, specs: EnvSpecs) -> None:
        super().__init__(specs, num_envs=ENVS)
        self.shown: Columns = {}
        """Each env's present state, before any transform."""

    def _reset(self, rows: Tensor) -> Columns:
        state = from_tensordict(self.simulator_specs.state.rand(rows.shape, generator=self.generator))
        if "action_mask" in state:
            state["action_mask"] = map_leaves(self._mask_like, state["action_mask"])
        self.shown = put(self.shown, rows, state) if len(rows) < ENVS else state
        return state

    def _mask_like(self, flags: Tensor) -> Tensor:
        """Forbids at most one value, so that every choice keeps another."""
        width = flags.shape[-1]
        forbidden = torch.randint(width, (*flags.shape[:-1], 1), generator=self.generator)
        return (torch.arange(width) != forbidden) | (width == 1)

    def _step(self, action: Any, rows: Tensor) -> Columns:
        specs = self.simulator_specs
        outcome = from_tensordict(specs.outcome.zero(rows.shape))
        reward, chance = torch.rand(2, len(rows), generator=self.generator)
        ends = {"terminated": chance < 0.1, "truncated": torch.zeros_like(rows, dtype=torch.bool)}
        return self._reset(rows) | outcome | ends | {"reward": reward}


def play(env: StandIn, policy: nn.Module, beside: list[str]) -> TensorDict:
    """Steps `[env, time]` with `is_init`, `action` and `given`: the state before the transforms.

    The entries `beside` are added to that from the state after them.
    """
    state, steps = env.eval().reset(0), []
    for _ in range(STEPS):
        given = env.shown | from_tensordict(state.select(*beside))
        state = policy(state)
        steps.append(state.select("is_init", "action").set("given", to_tensordict(given, (ENVS,))))
        _, state = env.step(state)
    return TensorDict.stack(steps, 1)


def compare(act: Act, portable: Portable, played: TensorDict) -> tuple[int, int]:
    """In how many steps `act`, with its own memory, gives the action that was played; and of how many."""
    agreeing = []
    # In batches of other sizes than the traced one.
    for steps in (played[:1], played[1:]):
        memory = portable.example.get("memory", torch.empty(ENVS, 0))[: len(steps)]
        for step in steps.unbind(1):
            memory = torch.where(step["is_init"].unsqueeze(1), 0.0, memory)
            found = act(portable.inputs(from_tensordict(step["given"]), memory))
            memory = found.get("next_memory", memory)
            expected = flat({"action": portable.simulators_action(from_tensordict(step["action"]))})
            agreeing.append(torch.stack([_same(found[name], expected[name]) for name in expected]).all(0))
    return int(torch.cat(agreeing).sum()), played.numel()


def _same(found: Any, expected: Tensor) -> Tensor:
    if expected.is_floating_point():
        tolerance = max(1e-4, 2 * torch.finfo(expected.dtype).eps)
        close = found.isclose(expected, tolerance, tolerance)
    else:
        close = found == expected
    return close.reshape(len(close), -1).all(1)
