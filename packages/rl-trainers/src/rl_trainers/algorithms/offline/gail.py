"""Generative adversarial imitation (Ho and Ermon, 2016): PPO on a reward for resembling the dataset."""

from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from rl_objectives.losses import GAILLoss

from ...capture.varying import in_python
from ...config.base import NonNegative, Positive, Ranges, Size
from ...config.changes import Changeable
from ...core.algorithm import Metrics, Source
from ...data.datasets import DataSettings, open_dataset, reseed
from ...networks.actions import RelaxedActions, side_by_side
from ...networks.encoder import Encoder
from ...optim import distributed
from ..online.ppo import PPO, PPOConfig


@dataclass(frozen=True, kw_only=True)
class GAILConfig(DataSettings, PPOConfig):
    tunable: ClassVar[Ranges] = {"discriminator_lr": (1e-4, 1e-2)}

    discriminator_lr: Positive = 1e-3
    """The discriminator's learning rate."""
    discriminator_steps: Changeable[Size] = 8
    """Its gradient steps for each rollout, each on minibatch_size steps of the policy and of the expert."""
    gradient_penalty: NonNegative = 0.1
    """Weight of the penalty that keeps the discriminator smooth."""
    imitation_reward: Changeable[Literal["positive", "negative", "logit"]] = "positive"
    """positive is -log(1 - D) and favours long episodes; negative is log D and favours short ones."""


class GAIL(PPO):
    """The env's own rewards are only reported."""

    Config: ClassVar[Any] = GAILConfig
    config: GAILConfig

    def __init__(self, config: GAILConfig) -> None:
        super().__init__(config)
        self.codes = RelaxedActions(self.task.action_spec)
        spec, entries = self.task.observation_spec, self._reading.actor_entries
        self.encoder = Encoder(spec, normalize=True, images=config.images, entries=entries)
        discriminator = self.make_mlp(self.encoder.out_features + self.codes.reals + self.codes.logits, 1)
        self.adversary = GAILLoss(discriminator, gradient_penalty=config.gradient_penalty)
        self.to(config.device)
        parameters = [*self.encoder.parameters(), *discriminator.parameters()]
        self.adversary_optimizer = self.make_optimizer(parameters, lr=config.discriminator_lr)

    def source(self) -> Source:
        self._dataset = open_dataset(self)
        self._example = self._dataset.get(self._dataset.episode_ids()[0][:1]).to(self.config.device)
        return super().source()

    def _expert_steps(self, count: int) -> TensorDict:
        """A dataset draws outside torch, so a recording calls on it in each run."""
        steps = self._example.select("observation", "action").expand(count).clone()
        keys = list(steps.keys(include_nested=True, leaves_only=True))

        def fill(tensors: list[Tensor]) -> None:
            sample = reseed(self._dataset).sample(count)
            for key, tensor in zip(keys, tensors, strict=True):
                tensor.copy_(sample.get(key))

        in_python(fill, [steps.get(key) for key in keys])
        return steps

    def _pairs(self, steps: TensorDict) -> Any:
        action = side_by_side(self.codes.from_env(steps.get("action")))
        return TensorDict(
            observation=self.encoder(steps.get("observation")), action=action, batch_size=steps.shape
        )

    def reward(self, batch: TensorDict) -> tuple[Tensor, Metrics]:
        config, own = self.config, batch.select("observation", "action").reshape(-1)
        self.encoder.observe(own.get("observation"))
        distributed.broadcast(self.encoder.buffers())
        count = int(config.minibatch_size)
        for _ in range(config.discriminator_steps):
            expert = self._pairs(self._expert_steps(count))
            chosen = self._pairs(own[torch.randint(len(own), (count,))])
            output = self.adversary(chosen.set("expert", expert))
            self.adversary_optimizer.step(output.loss)
        with torch.no_grad():
            pairs = self._pairs(batch)
            logit = self.adversary.discriminator(pairs.get("observation"), pairs.get("action")).squeeze(-1)
        imitation = {"positive": F.softplus, "negative": F.logsigmoid, "logit": torch.clone}
        reward = imitation[config.imitation_reward](logit)
        total, metrics = super().reward(batch.copy().set(("next", "reward"), reward))
        return total, metrics | output.metrics | {"imitation_reward": reward.mean()}
