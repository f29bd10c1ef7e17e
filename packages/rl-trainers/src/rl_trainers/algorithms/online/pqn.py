"""Parallelised Q-network (Gallici et al., 2025): Q(lambda) with layer norm, without replay or a target."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from rl_collectors import EpsilonGreedy, Linear
from rl_objectives.functional import td_lambda
from rl_objectives.nn import Categorical, QHead, masked

from ...capture.captured import subroutine
from ...config.base import Count, Fraction, Positive, Ranges, Size, Width
from ...config.changes import Changeable
from ...core.algorithm import Metrics, Source
from ...data.rollouts import Rollouts
from ...networks.actions import JointActions
from ...networks.heads import Greedy
from ...networks.policy import Policy
from ..agent import Agent, AgentConfig
from .minibatches import as_rows, minibatches, require_whole_sequences
from .on_policy import OnPolicyConfig


@dataclass(frozen=True, kw_only=True)
class PQNConfig(AgentConfig):
    tunable: ClassVar[Ranges] = {"gamma": (0.9, 0.999), "q_lambda": (0.3, 0.95), "epsilon_end": (0.005, 0.2)}
    refused: ClassVar[Mapping[str, str]] = {**AgentConfig.refused, **OnPolicyConfig.refused}

    num_envs: Size = 16
    rollout_steps: Size = 16
    hidden: tuple[Width, ...] = (128, 128)
    lr: Positive = 5e-4
    max_grad_norm: Positive | None = 10.0
    normalize_observations: bool = True
    q_lambda: Fraction = 0.8
    """From one-step targets (0) to Monte Carlo returns (1)."""
    epochs: Changeable[Size] = 4
    """Passes over each rollout."""
    minibatch_size: Changeable[Size] = 64
    """Steps in one gradient step."""
    epsilon_end: Fraction = 0.05
    """Chance of a random action once it has fallen from 1."""
    epsilon_steps: Changeable[Count] = 10_000
    """Steps over which that chance falls."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole_sequences(self)


class PQN(Agent):
    Config = PQNConfig
    config: PQNConfig

    def __init__(self, config: PQNConfig) -> None:
        super().__init__(config)
        spec = self.task.action_spec
        if obstacle := JointActions.obstacle(spec):
            raise self._refuse_actions("discrete actions", obstacle, "sac or ppo")
        self.trunk, self.actions = self.make_trunk(), JointActions(spec)
        sizes = self.trunk.out_features, self.actions.logits, config.hidden
        self.values = Greedy(QHead(*sizes, activation=config.activation, norm="layer"), nn.Identity())
        self.actor_policy = Policy(self.trunk, self.values, self.actions, "mode")
        epsilon = Linear(1.0, config.epsilon_end, config.epsilon_steps)
        self.behaviour = EpsilonGreedy(self.actor_policy, spec, epsilon)
        self.to(config.device)
        self.optimizer = self.make_optimizer(self.actor_policy.parameters())

    def source(self) -> Source:
        return Rollouts(self)

    def schedule(self, steps: int) -> None:
        super().schedule(steps)
        self.behaviour.set_frames(steps)  # type: ignore[operator]

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        config, outcome = self.config, batch.get("next")
        reward, extra = self.reward(batch)
        ends = outcome.get("terminated"), outcome.get("truncated")
        target = td_lambda(
            reward, self.best_values(outcome), *ends, gamma=config.gamma, lmbda=config.q_lambda
        )
        steps = batch.copy().set("target", target).set("chosen", self.actions.from_env(batch.get("action")))
        rows = as_rows(steps, ("observation", "chosen", "target"), config)
        for _ in range(config.epochs):
            for chosen in minibatches(rows, config):
                yield self.minibatch_step(rows, chosen) | extra

    @torch.no_grad()
    def best_values(self, outcome: TensorDict) -> Tensor:
        """Of the best legal action after each step."""
        successors = outcome.select("observation", "memory", strict=False).reshape(-1, 1)
        values = self.values.network(self.trunk(successors)[0]).reshape(*outcome.shape, -1)
        best = masked(Categorical(values), self.actions.legal(outcome.get("action_mask", None))).mode
        return values.gather(-1, best.unsqueeze(-1)).squeeze(-1)

    @subroutine
    def minibatch_step(self, rows: TensorDict, chosen: Tensor) -> Metrics:
        steps = rows[chosen]
        values = self.values.network(self.trunk(steps)[0])
        value = values.gather(-1, steps.get("chosen").unsqueeze(-1)).squeeze(-1)
        loss = (value - steps.get("target")).square().mean()
        return {"q_loss": loss.detach(), "q": value.detach().mean(), "grad_norm": self.optimizer.step(loss)}
