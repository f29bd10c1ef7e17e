"""The family that learns from a replay buffer, with target networks.

There is one trunk, and only the critic's loss trains it, as in DrQ-v2 (Yarats et al., 2022).
"""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from rl_collectors import Explorer
from rl_objectives.losses import Keys, LossOutput
from rl_objectives.nn import Target

from ...config.base import Count, Fraction, NonNegative, Positive, Ranges, Size, Width
from ...core.algorithm import Metrics, Source
from ...data.goals import Goals
from ...data.replay import Replay
from ...data.resident import ResidentReplay
from ...networks.actions import Actions
from ..agent import Agent, AgentConfig
from .sequences import n_step_within, with_last_successor

KEYS = Keys(
    observation="actor_features",
    next_observation="next_actor_features",
    critic_observation="critic_features",
    next_critic_observation="next_critic_features",
    action_mask="legal",
    next_action_mask="next_legal",
    reward="reward",
    terminated="terminated",
)


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(AgentConfig):
    tunable: ClassVar[Ranges] = {"batch_size": (32, 512)}

    hidden: tuple[Width, ...] = (256, 256)
    buffer_size: Count = 1_000_000
    """Steps that the replay buffer holds."""
    buffer_device: str = "auto"
    """Where the replay buffer keeps them. auto is where the env's tensors live."""
    batch_size: Size = 256
    """Steps in one gradient step."""
    warmup_steps: Count = 1000
    """Steps of random actions before learning starts."""
    updates_per_step: Positive = 1.0
    """Gradient steps for each step of an env. May be a fraction."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_size < self.num_envs * self.rollout_steps:
            raise ValueError(f"buffer_size ({self.buffer_size}) cannot hold one rollout of all envs.")

    @property
    def _buffer_on(self) -> str:
        """The device that `buffer_device` stands for."""
        return self._env_on if self.buffer_device == "auto" else self.buffer_device


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(ReplayConfig):
    tunable: ClassVar[Ranges] = {"gamma": (0.9, 0.999), "tau": (0.002, 0.1)}

    tau: Fraction = 0.005
    """How far a target network moves towards its online network; 1 copies it."""
    target_interval: Size = 1
    """Gradient steps between moves of the target networks."""
    n_step: Size = 1
    """Rewards that are summed before bootstrapping."""
    prioritized: bool = False
    """Replay steps with large errors more often."""
    priority_alpha: NonNegative = 0.6
    """Exponent of the priorities; 0 is uniform."""
    priority_beta: Fraction = 0.4
    """Exponent of the importance weights at the start. It rises to 1."""
    priority_beta_steps: Count = 100_000
    """Steps over which that exponent rises."""
    hindsight: Fraction = 0.0
    """Share of replayed steps whose goal is replaced by one reached later; 0.8 is usual."""
    burn_in: Count = 0
    """With memory: steps replayed before each sequence, only to refresh the recorded state."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hindsight and self.memory != "none":
            raise ValueError("hindsight cannot go with memory: what was remembered depends on the old goal.")


class OffPolicy(Agent):
    config: OffPolicyConfig
    actions: Actions
    loss: Any

    def __init__(self, config: OffPolicyConfig, *, targets: bool = True) -> None:
        super().__init__(config)
        self.random_steps = config.warmup_steps
        self.goals = Goals(self.task) if config.hindsight else None
        self.trunk = self.make_trunk()
        learns = any(True for _ in self.trunk.parameters())
        self.target_trunk = Target(self.trunk) if targets and learns else None

    @abstractmethod
    def learn(self, inputs: TensorDict) -> tuple[LossOutput, Metrics]:
        """One gradient step. Returns the critic's output, and all metrics."""

    def source(self) -> Source:
        return ResidentReplay(self) if ResidentReplay.serves(self) else Replay(self)

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        reward, extra = self.reward(batch)
        output, metrics = self.learn(self._inputs(batch, reward))
        if self.config.prioritized:
            assert output.priority is not None
            batch.set("priority", output.priority)
        if self._targets_are_due():
            self.loss.update_targets(self.config.tau)
            if self.target_trunk is not None:
                self.target_trunk.update(self.config.tau)
        yield metrics | extra

    def schedule(self, steps: int) -> None:
        super().schedule(steps)
        for explorer in self._explorers:
            explorer.set_frames(steps)

    @cached_property
    def _explorers(self) -> list[Explorer]:
        return [module for module in self.behaviour.modules() if isinstance(module, Explorer)]

    def _targets_are_due(self) -> bool:
        return (self.updates + 1) % self.config.target_interval == 0

    def _features(self, batch: TensorDict) -> tuple[Tensor, Tensor, Tensor]:
        """Of each step; of its successor; and of its successor by the target trunk."""
        target = self.target_trunk
        if self.trunk.state_size:
            sequence = with_last_successor(batch)
            (features,) = self.trunk(sequence)
            following = features[:, 1:].detach()
            return features[:, :-1], following, following if target is None else target(sequence)[0][:, 1:]
        with torch.no_grad():
            (following,) = self.trunk(batch.get("next"))
        return self.trunk(batch)[0], following, following if target is None else target(batch.get("next"))[0]

    def _inputs(self, batch: TensorDict, reward: Tensor) -> TensorDict:
        """The batch as the losses take it: features for observations, and actions as networks write them."""
        outcome = batch.get("next")
        features, following, lagging = self._features(batch)
        successor = {
            "next_actor_features": following,
            "next_critic_features": lagging,
            "terminated": outcome.get("terminated"),
        }
        inputs = {
            "actor_features": features.detach(),
            "critic_features": features,
            "action": self.actions.from_env(batch.get("action")),
            "reward": reward,
        }
        if "action_mask" in batch:
            inputs["legal"] = self.actions.legal(batch.get("action_mask"))
            successor["next_legal"] = self.actions.legal(outcome.get("action_mask"))
        inputs |= {key: batch.get(key) for key in ("mask", "weight", "discount") if key in batch}
        if self.trunk.state_size and self.config.n_step > 1:
            mask, steps = batch.get("mask"), TensorDict(successor, batch.shape)
            successor = n_step_within(reward, mask, steps, self.config.n_step, self.config.gamma)
        return TensorDict(inputs | dict(successor), batch.shape)
