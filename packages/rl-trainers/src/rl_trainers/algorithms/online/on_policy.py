"""What algorithms share that learn a policy and a state value from their own fresh rollouts."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from rl_objectives.losses import Keys, with_advantage
from rl_objectives.nn import ConvNet, RunningMoments, init_orthogonal

from ...config.base import Fraction, NonNegative, Positive, Ranges, Real, Size
from ...config.changes import Changeable, Fixed
from ...core.algorithm import Metrics, Source
from ...data.episodes import EpisodeSum
from ...data.rollouts import Rollouts
from ...networks.actions import Actions
from ...networks.heads import Actor
from ...networks.parts import Image
from ...networks.policy import Policy
from ..agent import Activation, Agent, AgentConfig
from .sde import SDE, SDEActor, SDESettings

KEYS = Keys(
    observation="actor_features",
    critic_observation="critic_features",
    next_critic_observation="next_features",
    action="draw",
    action_mask="legal",
    reward="reward",
)


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(SDESettings, AgentConfig):
    tunable: ClassVar[Ranges] = {
        "gamma": (0.9, 0.999),
        "gae_lambda": (0.7, 0.99),
        "entropy_coef": (1e-5, 0.05),
    }

    refused: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ["prioritized", "n_step", "hindsight", "buffer_size"], "keeps no replay buffer. Try dqn or sac"
    )

    num_envs: Size = 8
    actor_lr: Positive | None = None
    """The actor's learning rate, if it is not lr."""
    critic_lr: Positive | None = None
    """The critic's learning rate, if it is not lr. What both share keeps lr."""
    max_grad_norm: Positive | None = 0.5
    activation: Activation = "tanh"
    normalize_observations: bool = True
    normalize_rewards: Changeable[bool] = True
    """Divide rewards by the running deviation of the discounted return, or by the largest if that is more."""
    gae_lambda: Fraction = 0.95
    """From one-step targets (0) to Monte Carlo returns (1)."""
    entropy_coef: NonNegative = 0.0
    """Weight of the entropy bonus."""
    value_coef: NonNegative = 0.5
    """Weight of the critic's loss."""
    log_std: Fixed[Real] = 0.0
    """Initial log deviation of continuous actions, in half-ranges."""
    shared_trunk: bool = True
    """Whether actor and critic share the image encoder and the memory. Their heads are always apart."""
    critic_only: tuple[str, ...] = ()
    """Entries of a dict observation that only critics see, such as a simulator's true state."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sde and self.log_std:
            raise ValueError("With sde the noise starts at sde_log_std. Leave out log_std.")


class OnPolicy(Agent):
    """By default one gradient step on each whole rollout."""

    config: OnPolicyConfig
    largest_reward: Tensor
    whole_episodes: ClassVar[bool] = False

    def __init__(self, config: OnPolicyConfig) -> None:
        super().__init__(config)
        self.trunk = self.make_trunk(copies=1 if config.shared_trunk else 2)
        if config.network_version > 1:
            self._strengthen_image_features()
        self.actions = Actions(self.task.action_spec)
        width = self.trunk.out_features
        actor = self._make_actor(width)
        self.critic = self.make_critic(self.trunk.critic_features)
        weights = {"entropy_coef": config.entropy_coef, "value_coef": config.value_coef}
        self.loss = self.make_loss(actor, self.critic, keys=KEYS, **weights)
        self.behaviour = self.actor_policy = Policy(self.trunk, actor, self.actions, "scored")
        if config.sde:
            self.behaviour = SDE(self.actor_policy, config.sde_every)
        self.returns, self.return_moments = EpisodeSum(config.num_envs, config.gamma), RunningMoments()
        self.register_buffer("largest_reward", torch.tensor(1e-8))
        self.to(config.device)
        learned = [*self.trunk.parameters(), *self.loss.parameters()]
        lrs = {actor: config.actor_lr, self.critic: config.critic_lr}
        if not config.shared_trunk:
            for copies in (self.trunk.encoders, self.trunk.memories):
                lrs |= zip(copies, (config.actor_lr, config.critic_lr), strict=False)
        self.optimizer = self.make_optimizer(learned, eps=1e-5, module_lrs=lrs)

    def _strengthen_image_features(self) -> None:
        """With torch's first weights, a screen's features are too faint for the small last layer."""
        for part in self.trunk.modules():
            if type(part) is Image and isinstance(getattr(part, "network", None), ConvNet):
                init_orthogonal(part.network)

    def _make_actor(self, features: int) -> nn.Module:
        def make_network(outputs: int) -> Any:
            # A small last layer starts every action equally likely.
            return init_orthogonal(self.make_mlp(features, outputs), last_gain=0.01)

        if self.config.sde:
            return SDEActor(self.actions, make_network, self.config.sde_log_std, squashed=False)
        return Actor(self.actions, make_network, "normal", log_std=self.config.log_std)

    @abstractmethod
    def make_loss(self, actor: nn.Module, critic: nn.Module, **options: Any) -> Any: ...

    def make_critic(self, features: int) -> nn.Module:
        return init_orthogonal(self.make_mlp(features, 1), last_gain=1.0)

    def source(self) -> Source:
        return Rollouts(self, episodes=self.whole_episodes)

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        rollout, extra = self.prepare(batch)
        for metrics in self.learn(rollout):
            yield metrics | extra

    def learn(self, rollout: TensorDict) -> Iterator[Metrics]:
        yield self.step(self.with_advantage(self.with_features(rollout)))

    def step(self, batch: TensorDict) -> Metrics:
        output = self.loss(batch)
        return output.metrics | {"grad_norm": self.optimizer.step(output.loss)}

    def prepare(self, rollout: TensorDict) -> tuple[TensorDict, Metrics]:
        """A shallow copy with the reward and the action mask as the loss takes them."""
        reward, metrics = self.reward(rollout)
        if self.config.normalize_rewards:
            self.return_moments.update(self.returns(rollout, reward), rollout.get("mask", None))
            # Until the returns have varied, their deviation says nothing of their size.
            spread = self.return_moments.var.sqrt().maximum(self.return_moments.mean.abs() / 2).float()
            # Rare rewards give a small deviation, and would be blown up beyond what the critic can follow.
            seen = reward if "mask" not in rollout else torch.where(rollout.get("mask"), reward, 0.0)
            self.largest_reward.clamp_(min=seen.abs().max())
            reward = reward / spread.maximum(self.largest_reward)
        prepared = rollout.copy().set("reward", reward)
        if "action_mask" in rollout:
            prepared.set("legal", self.actions.legal(rollout.get("action_mask")))
        return prepared, metrics

    def with_features(self, steps: TensorDict) -> TensorDict:
        features = self.trunk(steps)
        return steps.set("actor_features", features[0]).set("critic_features", features[-1])

    @torch.no_grad()
    def with_next_features(self, rollout: TensorDict) -> TensorDict:
        """The next step's features serve, except where the episode, the rollout or the valid steps end."""
        ends = rollout.get(("next", "done")).clone()
        if (mask := rollout.get("mask", None)) is not None:
            ends |= mask & ~mask.roll(-1, 1)
        ends[:, -1] = True
        following: Tensor = rollout.get("critic_features").roll(-1, 1)
        successors = rollout.get("next").select("observation", "memory", strict=False)
        # Picking out the ends would wait for a GPU, and vary a recording's shapes.
        picks = ends.is_cpu and not is_in_torch_dispatch_mode()
        last = successors[ends] if picks else successors.reshape(-1)
        features = self.with_features(last.unsqueeze(1)).get("critic_features").squeeze(1)
        if picks:
            following[ends] = features
        else:
            following = torch.where(ends.unsqueeze(-1), features.view_as(following), following)
        return rollout.set("next_features", following)

    def with_advantage(self, rollout: TensorDict) -> Any:
        gamma, lmbda = self.config.gamma, self.config.gae_lambda
        return with_advantage(
            self.with_next_features(rollout), self.critic, gamma=gamma, lmbda=lmbda, keys=KEYS
        )
