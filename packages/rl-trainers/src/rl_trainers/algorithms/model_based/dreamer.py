"""DreamerV3 (Hafner et al., 2023): an actor and a critic that learn only inside a learned world model."""

import copy
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from rl_buffers import Slices
from rl_objectives.losses import DreamerLoss, WorldModelLoss
from rl_objectives.nn import MLP, RSSM, TwoHotHead, WorldModel

from ...config.base import Count, Fraction, NonNegative, Positive, Ranges, Size, Width
from ...config.changes import Changeable, Fixed
from ...core.algorithm import Metrics, Source
from ...data.replay import Buffered
from ...networks.widths import Joined
from ...optim import distributed
from ..agent import Activation, Agent
from ..online.off_policy import ReplayConfig
from .acting import ActorChoice, Belief, BoundedActor, MixedActions
from .senses import Embedding, Reconstruction, seen_in


@dataclass(frozen=True, kw_only=True)
class DreamerConfig(ReplayConfig):
    tunable: ClassVar[Ranges] = {
        "actor_lr": (1e-5, 3e-3),
        "batch_size": (128, 1024),
        "entropy_coef": (1e-5, 1e-2),
        "gamma": (0.9, 0.999),
    }
    resizable: ClassVar[Ranges] = {"groups": (4, 32)}

    refused: ClassVar = {
        "n_step": "learns from lambda-returns over --horizon imagined steps",
        "prioritized": "replays all slices alike",
        "hindsight": "does not relabel goals",
        "burn_in": "starts each slice from an empty memory",
    }

    num_envs: Size = 4
    hidden: tuple[Width, ...] = (128, 128)
    activation: Activation = "silu"
    normalize_observations: bool = True
    lr: Positive = 1e-3
    """The world model's learning rate."""
    actor_lr: Positive = 3e-4
    """The actor's learning rate."""
    critic_lr: Positive | None = None
    """The critic's learning rate, if it is not actor_lr."""
    max_grad_norm: Positive | None = 100.0
    batch_size: Size = 512
    """Replayed steps in one gradient step."""
    warmup_steps: Count = 1000
    """Steps of the untrained actor, which is close to random, before learning starts."""
    updates_per_step: Positive = 0.125
    memory: Literal["gru"] = "gru"
    """The world model's memory is always a GRU."""
    memory_size: Width = 128
    memory_layers: None = None
    """It has one layer."""
    sequence_length: Size = 16
    """Steps in a replayed slice. Each starts from an empty memory, so it must span what is to be recalled."""
    groups: Width = 8
    """One-hot vectors in a latent."""
    classes: Annotated[Width, Field(ge=2)] = 16
    """The length of each."""
    reconstruction_coef: NonNegative = 1.0
    """Weight of reconstructing observations."""
    dynamics_coef: NonNegative = 1.0
    """Weight of drawing the prior to the posterior."""
    representation_coef: NonNegative = 0.1
    """Weight of drawing the posterior to the prior."""
    free_nats: NonNegative = 1.0
    """Below this divergence, neither is drawn to the other."""
    bins: Annotated[Width, Field(ge=2)] = 255
    """Bins of the predicted rewards and values."""
    bin_limit: Fixed[Annotated[Positive, Field(le=80)]] = 20.0
    """The outermost bin, in symlog: rewards and values reach to about plus or minus e to this power."""
    dreams: Changeable[Size] = 256
    """Trajectories imagined in one gradient step, each from a replayed step."""
    horizon: Changeable[Size] = 15
    """Steps of each."""
    value_lambda: Fraction = 0.95
    """Lambda of the returns over them."""
    entropy_coef: NonNegative = 3e-4
    """Weight of the actor's entropy."""
    tau: Fraction = 0.02
    """How far the critic's lagging copy, which regularises it, moves in each gradient step."""
    critic_only: tuple[str, ...] = ()
    """Entries of a dict observation that the world model learns to predict but never reads."""


class _Slices(Buffered):
    def _store(self, rollout: TensorDict) -> None:
        super()._store(rollout.exclude("memory"))


class Dreamer(Agent):
    Config = DreamerConfig
    config: DreamerConfig
    actor_policy: Any

    def __init__(self, config: DreamerConfig) -> None:
        super().__init__(config)
        self.actions = actions = MixedActions(self.task.action_spec)
        if not actions.bounded:
            raise self._refuse_actions("bounded actions", "has actions without finite bounds", "ppo")
        self._masked = "action_mask" in self.task.specs.state
        self.model = model = self._make_model()
        self.model_loss = WorldModelLoss(
            model,
            reconstruction_coef=config.reconstruction_coef,
            dynamics_coef=config.dynamics_coef,
            representation_coef=config.representation_coef,
            free_nats=config.free_nats,
        )
        actor, critic = BoundedActor(actions, self._make_actor_network), self._make_two_hot(model.rssm)
        self.loss = DreamerLoss(
            actor, critic, gamma=config.gamma, lmbda=config.value_lambda, entropy_coef=config.entropy_coef
        )
        self.actor_policy = Belief(model.encoder, model.rssm, actions, ActorChoice(actor, actions))
        self.behaviour = self.actor_policy
        self.to(config.device)
        self.model_optimizer = self.make_optimizer(model.parameters())
        self.actor_optimizer = self.make_optimizer(
            self.loss.parameters(), lr=config.actor_lr, module_lrs={critic: config.critic_lr}
        )

    def _make_model(self) -> WorldModel:
        config, actions = self.config, self.actions
        flags = actions.logits if self._masked else 0
        encoder = self.make_encoder()
        embedding = Embedding(encoder, flags, self._make_network)
        sizes = Joined(config.memory_size), config.groups, config.classes
        rssm = RSSM(embedding.out_features, actions.reals + actions.logits, *sizes)
        self.targets = None
        if self._reading.paths != self._reading.actor_paths:
            # The critic sees only latents, so these are taught what it may know (Lambrechts et al., 2024).
            self.targets = self._make_encoder(self._reading.entries).requires_grad_(False)
        decoder = Reconstruction(self.targets or encoder, flags, rssm.out_features, self._make_network)
        termination = self._make_network(rssm.out_features, 1)
        return WorldModel(embedding, rssm, decoder, self._make_two_hot(rssm), termination)

    def _make_network(self, in_features: int, out_features: int | None = None) -> MLP:
        return MLP(in_features, self.config.hidden, out_features, self.config.activation, norm="layer")

    def _make_two_hot(self, rssm: RSSM) -> nn.Module:
        network = self._make_network(rssm.out_features)
        return nn.Sequential(
            network, TwoHotHead(network.out_features, self.config.bins, self.config.bin_limit)
        )

    @torch.no_grad()
    def _make_actor_network(self, outputs: int) -> nn.Module:
        network = self._make_network(self.model.rssm.out_features, outputs)
        for parameter in network.layers[-1].parameters():
            parameter.mul_(0.01)
        return network

    def observe(self, rollout: TensorDict) -> None:
        super().observe(rollout)
        if self.targets is not None:
            self.targets.observe(rollout.get("observation"), rollout.get("mask", None))
            distributed.broadcast(self.targets.buffers())

    def source(self) -> Source:
        length = self.config.sequence_length
        return _Slices(self, max(self.config.batch_size // length, 1), unit=Slices(length, pad=True))

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        config = self.config
        reward, extra = self.reward(batch)
        outcome = batch.get("next").select("terminated", "truncated")
        outcome.update({"observation": seen_in(batch.get("next"), self.actions), "reward": reward})
        inputs = {"observation": seen_in(batch, self.actions), "next": outcome, "mask": batch.get("mask")}
        inputs["action"] = self.actions.from_env(batch.get("action"))
        fit = self.model_loss(TensorDict(inputs, batch.shape))
        metrics = fit.metrics | {"grad_norm": self.model_optimizer.step(fit.loss)}

        chosen = torch.multinomial(batch.get("mask").flatten().float(), config.dreams, replacement=True)
        starts, legal = fit.latent.flatten(0, 1)[chosen], self._legal if self._masked else None
        dreamed = self.loss(self.model.imagine(starts, self.loss.actor, config.horizon, legal))
        metrics |= dreamed.metrics | {"actor_grad_norm": self.actor_optimizer.step(dreamed.loss)}
        self.loss.update_targets(config.tau)
        yield metrics | extra

    def _legal(self, latent: Tensor) -> Any:
        """The action mask that the model expects, as the actor's distribution takes it."""
        flags = self.model.get_submodule("decoder.legal")(latent) > 0
        return {"choice": flags} if self.actions.reals else flags

    def planning_policy(self, planner: Callable[..., nn.Module], **options: Any) -> nn.Module:
        """A snapshot that plans in the world model, and values each plan's end by the critic.

        `planner` is `CEM` or `MPPI` of rl-collectors, and `options` go to it.
        """
        dream = copy.deepcopy(_Dream(self.model, self.loss.critic, self.actions))
        options = {"gamma": self.config.gamma, "value": dream.value} | options
        chooser = planner(dream, self.task.action_spec, key="latent", **options)
        return (
            Belief(dream.model.encoder, dream.model.rssm, dream.actions, chooser).eval().requires_grad_(False)
        )


class _Dream(nn.Module):
    """The world model as a planner takes it, with the env's own actions."""

    def __init__(self, model: WorldModel, critic: nn.Module, actions: MixedActions) -> None:
        super().__init__()
        self.model, self.critic, self.actions = model, critic, actions

    def forward(self, latent: Tensor, action: Any) -> tuple[Tensor, Tensor, Tensor]:
        return self.model(latent, self.actions.from_env(action))

    def value(self, latent: Tensor) -> Tensor:
        return self.critic(latent).mean
