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

from ..errors import RunError
from ..networks.actions import side_by_side
from ..networks.encoder import Encoder
from ..networks.policy import Policy
from ..task import Task

SPENT = "target_return"
"""Under `TargetReturn(0)`, minus what the episode has earned so far."""


class ConditionedTask(Task):
    def maker(self, num_envs: int) -> Callable[[], Env]:
        return partial(_with_earnings, super().maker(num_envs))


def _with_earnings(make: Callable[[], Env]) -> Env:
    return make().append(TargetReturn(0.0, SPENT))


class History(nn.Module):
    """Reads the last `context` steps. A token holds a step's return-to-go, observation and previous action.

    Acting keeps those steps in `memory` and reads them anew, so it sees exactly what training does.
    """

    state_size = 0
    """Nothing recorded is needed to replay a slice."""
    wanted: Tensor
    unit: Tensor

    def __init__(self, encoder: Encoder, action_width: int, optimism: float, **transformer: Any) -> None:
        super().__init__()
        self.encoder, self.action_width, self.optimism = encoder, action_width, optimism
        self.transformer = Transformer(1 + encoder.out_features + action_width, **transformer)
        self.out_features = 1 + encoder.out_features + self.transformer.out_features
        self.register_buffer("wanted", torch.zeros(()))
        self.register_buffer("unit", torch.ones(()))

    def forward(self, observation: Any, return_to_go: Tensor, action: Any) -> Tensor:
        """Slices `[batch, time]`. A step's features do not depend on its own action."""
        first = torch.zeros_like(return_to_go, dtype=torch.bool)
        first[:, 0] = True
        return self._read(self._present(observation, return_to_go), side_by_side(action), first)

    def _present(self, observation: Any, return_to_go: Tensor) -> Tensor:
        return torch.cat(((return_to_go / self.unit).unsqueeze(-1), self.encoder(observation)), -1)

    def _read(self, present: Tensor, actions: Tensor, first: Tensor) -> Tensor:
        tokens = torch.cat((present, actions.roll(1, 1).masked_fill(first.unsqueeze(-1), 0.0)), -1)
        read, _ = self.transformer(tokens, tokens.new_zeros(len(tokens), self.transformer.state_size), first)
        return torch.cat((present, read), -1)

    def act(self, state: TensorDict) -> Tensor:
        """A row of the memory is a flag that it is in use, the present, and last the action."""
        if SPENT not in state:
            raise RunError("A decision transformer needs an env with transforms=[TargetReturn(0)].")
        wanted = self.wanted + self.optimism * self.wanted.abs() if self.training else self.wanted
        present = self._present(state.get("observation"), wanted + state.get(SPENT))
        row = nn.functional.pad(present, (1, self.action_width), value=1.0).unsqueeze(1)
        if "memory" not in state:
            state.set("memory", row.new_zeros(len(row), self.transformer.context, row.shape[-1]))
        past = state.get("memory")[:, 1:].masked_fill(state.get("is_init").view(-1, 1, 1), 0.0)
        window = torch.cat((past, row), 1)
        state.set(("next", "memory"), window)
        used, present, actions = window.split([1, present.shape[-1], self.action_width], -1)
        return self._read(present, actions, used.squeeze(-1).cumsum(1) == 1)[:, -1]


class ConditionedPolicy(Policy):
    def forward(self, state: TensorDict) -> TensorDict:
        state = super().forward(state)
        taken = side_by_side(self.actions.from_env(state.get("action")))
        state.get(("next", "memory"))[:, -1, -taken.shape[-1] :] = taken
        return state
