"""Replay of steps that a search chose, each with the return that its mover went on to get."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_objectives.functional import td_lambda

from ..errors import RunError
from .replay import Buffered


def value_targets(rollout: TensorDict, following: Tensor, *, gamma: float, lmbda: float) -> Tensor:
    """Each mover's lambda-return over the search's values.

    `following` is the network's value of each successor, for those that the rollout holds no search of.
    """
    outcome = rollout.get("next")
    searched = ~outcome.get("done")
    searched[:, -1] = False
    next_value = torch.where(searched, rollout.get("search_value").roll(-1, 1), following)
    discount = torch.full_like(next_value, gamma)
    if "player" in rollout:
        discount = discount.where(outcome.get("player") == rollout.get("player"), -gamma)
    ends = outcome.get("terminated"), outcome.get("truncated")
    return td_lambda(outcome.get("reward"), next_value, *ends, discount, lmbda)


class SearchedSteps(Buffered):
    def __init__(self, agent: Any) -> None:
        super().__init__(agent, agent.config.batch_size)

    @torch.no_grad()
    def _store(self, rollout: TensorDict) -> None:
        agent = self._agent
        rollout = rollout.to(agent.config.device)
        outcome = rollout.get("next")
        if "agent_reward" in outcome and outcome.get("agent_reward").sum(-1).abs().max() > 1e-4:
            raise RunError(f"The players' rewards in {agent.task.name} do not sum to 0. Try ippo or idqn.")
        outcome = outcome.copy().set("reward", agent.reward(rollout)[0])
        _, following = agent.network(outcome.get("observation"))
        steps, config = rollout.copy().set("next", outcome), agent.config
        targets = value_targets(steps, following, gamma=config.gamma, lmbda=config.value_lambda)
        super()._store(rollout.set("value_target", targets))
