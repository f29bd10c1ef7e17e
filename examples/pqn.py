"""A whole algorithm in one file: PQN (Gallici et al., 2025), Q(lambda) without replay or a target network.

From the command line: rl train examples/pqn.py:PQN --env CartPole-v1 --q-lambda 0.8
"""

import statistics

import torch
from pydantic.dataclasses import dataclass
from torch import nn

import rl_trainers
from rl_collectors import EpsilonGreedy, Linear
from rl_objectives.functional import td_lambda
from rl_objectives.nn import MLP
from rl_trainers.extending import Agent, AgentConfig, Rollouts


@dataclass(frozen=True, kw_only=True)
class PQNConfig(AgentConfig):
    num_envs: int = 16
    rollout_steps: int = 16
    lr: float = 2e-3
    q_lambda: float = 0.9
    """From one-step targets (0) to Monte Carlo returns (1)."""
    epsilon_steps: int = 10_000
    """Steps over which the chance of a random action falls."""


class Greedy(nn.Module):
    """A policy takes a state and writes `action` into it. This one knows no action masks."""

    def __init__(self, values):
        super().__init__()
        self.values = values

    def forward(self, state):
        return state.set("action", self.values(state["observation"]).argmax(-1))


class PQN(Agent):
    Config = PQNConfig
    capturable = True  # Record acting and `update` once, and run them natively.

    def __init__(self, config):
        super().__init__(config)
        encoder, actions = self.make_encoder(), self.task.action_spec
        head = MLP(encoder.out_features, config.hidden, actions.n, config.activation, norm="layer")
        self.values = nn.Sequential(encoder, head)
        self.actor_policy = Greedy(self.values)
        self.behaviour = EpsilonGreedy(self.actor_policy, actions, Linear(1.0, 0.05, config.epsilon_steps))
        self.to(config.device)
        self.optimizer = self.make_optimizer(self.values.parameters())

    def source(self):
        return Rollouts(self)

    def schedule(self, steps):
        super().schedule(steps)
        self.behaviour.set_frames(steps)

    def update(self, rollout):
        outcome, config = rollout["next"], self.config
        reward, metrics = self.reward(rollout)
        with torch.no_grad():
            best = self.values(outcome["observation"]).amax(-1)
            ends = outcome["terminated"], outcome["truncated"]
            target = td_lambda(reward, best, *ends, gamma=config.gamma, lmbda=config.q_lambda)
        steps = rollout.select("observation", "action").set("target", target).reshape(-1)
        for _ in range(4):
            for batch in steps[torch.randperm(len(steps))].chunk(2):
                value = self.values(batch["observation"]).gather(1, batch["action"][:, None])[:, 0]
                loss = (value - batch["target"]).square().mean()
                self.optimizer.step(loss)
                yield metrics | {"loss": loss.detach()}


if __name__ == "__main__":
    settings = {"steps": 100_000, "eval_every": 2048, "target_return": 200}
    trainer = rl_trainers.train("pqn:PQN", env="CartPole-v1", **settings)
    print(f"Mean return {statistics.fmean(trainer.evaluate(episodes=20, seed=1)):.1f}")
