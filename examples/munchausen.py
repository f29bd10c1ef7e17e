"""An off-policy algorithm in one file: Munchausen DQN (Vieillard et al., 2020).

It is soft Q-learning whose reward gains the scaled log-probability of the action that was taken.
From the command line: rl train examples/munchausen.py:Munchausen --env CartPole-v1 --prioritized true
"""

import statistics
from typing import Literal

import torch
from pydantic.dataclasses import dataclass
from torch import nn

import rl_trainers
from rl_collectors import EpsilonGreedy, Linear
from rl_objectives.nn import Target
from rl_trainers.extending import Agent, OffPolicyConfig, Replay


@dataclass(frozen=True, kw_only=True)
class MunchausenConfig(OffPolicyConfig):
    num_envs: int = 4
    hidden: tuple[int, ...] = (64, 64)
    memory: Literal["none"] = "none"
    lr: float = 1e-3
    batch_size: int = 128
    updates_per_step: float = 0.25
    tau: float = 0.02
    n_step: int = 3
    temperature: float = 0.03
    """Of the softmax over the values."""
    bonus: float = 0.9
    """Weight of the log-probability in the reward."""


class Greedy(nn.Sequential):
    """Takes the action with the highest value. It knows no action masks."""

    def forward(self, state):
        return state.set("action", super().forward(state["observation"]).argmax(-1))


class Munchausen(Agent):
    Config = MunchausenConfig
    capturable = True  # Record acting and `update` once, and run them natively.

    def __init__(self, config):
        super().__init__(config)
        encoder, actions = self.make_encoder(), self.task.action_spec
        self.values = nn.Sequential(encoder, self.make_mlp(encoder.out_features, actions.n))
        self.target_values = Target(self.values)
        self.actor_policy = Greedy(self.values)
        self.behaviour = EpsilonGreedy(self.actor_policy, actions, Linear(1.0, 0.05, 10_000))
        self.random_steps = config.warmup_steps
        self.to(config.device)
        self.optimizer = self.make_optimizer(self.values.parameters())

    def source(self):
        return Replay(self)

    def schedule(self, steps):
        super().schedule(steps)
        self.behaviour.set_frames(steps)

    def update(self, batch):
        config, outcome, action = self.config, batch["next"], batch["action"][:, None]
        reward, metrics = self.reward(batch)
        with torch.no_grad():
            log_policy = (self.target_values(batch["observation"]) / config.temperature).log_softmax(-1)
            bonus = (config.temperature * log_policy.gather(1, action)[:, 0]).clamp(min=-1)
            next_logits = self.target_values(outcome["observation"]) / config.temperature
            next_value = config.temperature * next_logits.logsumexp(-1)
            next_value = torch.where(outcome["terminated"], 0.0, next_value)
            # N-step rows bring their own discount, and prioritized ones a weight.
            target = reward + config.bonus * bonus + batch.get("discount", config.gamma) * next_value
        error = self.values(batch["observation"]).gather(1, action)[:, 0] - target
        loss = (batch.get("weight", 1.0) * error.square()).mean()
        self.optimizer.step(loss)
        if config.prioritized:
            batch["priority"] = error.detach().abs()
        if (self.updates + 1) % config.target_interval == 0:
            self.target_values.update(config.tau)
        yield metrics | {"loss": loss.detach()}


if __name__ == "__main__":
    settings = {"steps": 100_000, "eval_every": 2000, "target_return": 200}
    trainer = rl_trainers.train("munchausen:Munchausen", env="CartPole-v1", **settings)
    print(f"Mean return {statistics.fmean(trainer.evaluate(episodes=20, seed=1)):.1f}")
