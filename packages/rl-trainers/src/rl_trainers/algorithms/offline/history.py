"""A Decision Transformer's trunk, and the policy that acts by it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_envs import Env
from rl_envs.transforms import TargetReturn
from rl_objectives.nn import Transformer

from ...data.task import Task
from ...errors import RunError
from ...networks.actions import side_by_side
from ...networks.encoder import Encoder
from ...networks.policy import Policy

SPENT = "target_return"
"""Under `TargetReturn(0)`, minus what the episode has earned so far."""


class ConditionedTask(Task):
    def maker(self, num_envs: int) -> Callable[[], Env]:
        return partial(_with_earnings, super().maker(num_envs))


def _with_earnings(make: Callable[[], Env]) -> Env:
    return make().append(TargetReturn(0.0, SPENT))


class History(nn.Module):
    """Reads the last `context` steps. A token is a step's return-to-go, time, observation and last action.

    Acting keeps those steps in `memory` and reads them anew, so it sees exactly what training does.
    """

    state_size = 0
    """Nothing recorded is needed to replay a slice."""
    wanted: Tensor
    unit: Tensor
    length: Tensor

    def __init__(self, encoder: Encoder, action_width: int, optimism: float, **transformer: Any) -> None:
        super().__init__()
        self.encoder, self.action_width, self.optimism = encoder, action_width, optimism
        self.transformer = Transformer(2 + encoder.out_features + action_width, **transformer)
        self.out_features = 2 + encoder.out_features + self.transformer.out_features
        self.register_buffer("wanted", torch.zeros(()))
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("length", torch.ones(()))

    def forward(self, observation: Any, return_to_go: Tensor, step: Tensor, action: Any) -> Tensor:
        """Slices `[batch, time]`. A step's features do not depend on its own action."""
        first = torch.zeros_like(return_to_go, dtype=torch.bool)
        first[:, 0] = True
        return self._read(self._present(observation, return_to_go, step), side_by_side(action), first)

    def _present(self, observation: Any, return_to_go: Tensor, step: Tensor) -> Tensor:
        # Without the time, the end of a poor episode would look like any step of a good one.
        scalars = torch.stack((return_to_go / self.unit, step / self.length), -1)
        return torch.cat((scalars, self.encoder(observation)), -1)

    def _read(self, present: Tensor, actions: Tensor, first: Tensor) -> Tensor:
        tokens = torch.cat((present, actions.roll(1, 1).masked_fill(first.unsqueeze(-1), 0.0)), -1)
        read, _ = self.transformer(tokens, tokens.new_zeros(len(tokens), self.transformer.state_size), first)
        return torch.cat((present, read), -1)

    def act(self, state: TensorDict) -> Tensor:
        """A row of the memory is the step's number from 1 (0 if unused), the present, and the action."""
        if SPENT not in state:
            raise RunError("A decision transformer needs an env with transforms=[TargetReturn(0)].")
        wanted = self.wanted + self.optimism * self.wanted.abs() if self.training else self.wanted
        if "memory" not in state:
            width = 3 + self.encoder.out_features + self.action_width
            state.set("memory", wanted.new_zeros(len(state), self.transformer.context, width))
        past = state.get("memory").masked_fill(state.get("is_init").view(-1, 1, 1), 0.0)
        step = past[:, -1, 0]
        present = self._present(state.get("observation"), wanted + state.get(SPENT), step)
        row = torch.cat((step.unsqueeze(-1) + 1, nn.functional.pad(present, (0, self.action_width))), -1)
        window = torch.cat((past[:, 1:], row.unsqueeze(1)), 1)
        state.set(("next", "memory"), window)
        used, present, actions = window.split([1, present.shape[-1], self.action_width], -1)
        return self._read(present, actions, (used.squeeze(-1) > 0).cumsum(1) == 1)[:, -1]


class ConditionedPolicy(Policy):
    def forward(self, state: TensorDict) -> TensorDict:
        state = super().forward(state)
        taken = side_by_side(self.actions.from_env(state.get("action")))
        state.get(("next", "memory"))[:, -1, -taken.shape[-1] :] = taken
        return state
