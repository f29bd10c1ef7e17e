"""Probes for critics: chains of states whose values do not depend on the action."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_specs import Bounded, Composite

from ..columns import Columns
from ..specs import EnvSpecs
from ..tensor_env import TensorEnv
from .answers import answers

END = -1


@dataclass(frozen=True)
class Chain:
    """For each state, the reward for leaving it and its successor. Episodes begin in any of `starts`."""

    rewards: tuple[float, ...]
    successors: tuple[int, ...]
    starts: tuple[int, ...] = (0,)
    max_steps: int | None = None


CHAINS = {
    "ConstantReward": Chain(rewards=(1.0,), successors=(END,)),
    "ObservedReward": Chain(rewards=(-1.0, 1.0), successors=(END, END), starts=(0, 1)),
    "DiscountedReward": Chain(rewards=(0.0, 1.0), successors=(1, END)),
    # The successor is always state 1, while the next episode begins in either. So the values are wrong both
    # without bootstrapping and with bootstrapping from the observation after the reset.
    "Truncated": Chain(rewards=(0.0, 1.0), successors=(1, 1), starts=(0, 1), max_steps=1),
}


class ValueProbe(TensorEnv):
    """Walks along a chain and shows the state as a one-hot vector. Actions are ignored."""

    def __init__(
        self, chain: Chain, *, action: str = "discrete", num_envs: int = 1, device: torch.device | str = "cpu"
    ) -> None:
        count = len(chain.rewards)
        specs = EnvSpecs(Composite(observation=Bounded(0.0, 1.0, (count,))), answers(action).spec)
        super().__init__(specs, num_envs=num_envs, device=device, max_steps=chain.max_steps)
        self._codes = torch.eye(count, device=self.device)
        self._rewards, self._successors, self._starts = (
            torch.tensor(column, device=self.device)
            for column in (chain.rewards, chain.successors, chain.starts)
        )

    def known_values(self, gamma: float) -> tuple[Tensor, Tensor]:
        """Every observation `[state, size]` and its true value `[state]`, whatever the action."""
        moves = torch.where((self._successors != END)[:, None], self._codes[self._successors], 0.0)
        return self._codes.clone(), torch.linalg.solve(self._codes - gamma * moves, self._rewards)

    def initial(self, count: int) -> Columns:
        drawn = torch.randint(len(self._starts), (count,), generator=self.generator, device=self.device)
        return {"observation": self._codes[self._starts[drawn]]}

    def transition(self, state: Columns, action: Any) -> Columns:
        at = state["observation"].argmax(-1)
        successor = self._successors[at]
        # A terminal step shows the last state, whose value is not 0, so that bootstrapping past it shows.
        return {
            "observation": self._codes[successor],
            "reward": self._rewards[at],
            "terminated": successor == END,
        }
