"""Fitted Q evaluation (Le et al., 2019): the discounted return of another run's policy, from a dataset."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from rl_buffers import Slices, WithoutReplacement
from rl_objectives.losses import FQELoss, LossOutput

from ...config.base import Count, Fraction, NonNegative, Positive, Width
from ...config.changes import Changeable
from ...config.paths import Absolute
from ...core.algorithm import Metrics, Source
from ...data.datasets import RecordedSettings, open_dataset
from ...data.offline import Recorded
from ...data.task import Task
from ...errors import RunError
from ...networks.actions import RelaxedActions
from ...networks.heads import ActionCritic
from ...networks.policy import Policy
from ..online.off_policy import KEYS, OffPolicy, OffPolicyConfig
from .noisy import Noisy

_FIRST_STEPS = Slices(1, stride=10**9)


@dataclass(frozen=True, kw_only=True)
class FQEConfig(RecordedSettings, OffPolicyConfig):
    refused: ClassVar = {
        "population": "evaluates to its own estimate, so selection would favour overestimates",
        "critic_only": "trains nothing but a critic",
    }

    policy: Changeable[Annotated[str, Absolute]]
    """The folder of the run whose policy is judged."""
    checkpoint: int | str | None = None
    """A saved step of that run, or best; by default its last."""
    epsilon: Fraction = 0.0
    """Judge the policy with this chance of a random action."""
    noise_scale: NonNegative = 0.0
    """Judge the policy with normal noise of this many half-ranges on continuous actions."""
    steps: Count = 10_000
    hidden: tuple[Width, ...] = (128, 128)
    lr: Positive = 1e-3
    tau: Fraction = 0.1
    normalize_observations: bool = True
    # With these the values would be another policy's or another task's.
    memory: Literal["none"] = "none"
    n_step: Literal[1] = 1
    prioritized: Literal[False] = False
    hindsight: Literal[0] = 0

    def _check_without_env(self) -> None:
        """Its evaluations step no env."""


class FQE(OffPolicy):
    Config = FQEConfig
    config: FQEConfig
    unit: Tensor

    def __init__(self, config: FQEConfig) -> None:
        judged = Noisy(config.policy, config.checkpoint, config.epsilon, config.noise_scale)
        self._judged_specs = judged.task.specs
        super().__init__(config)
        self.behaviour = judged
        cpu = torch.device("cpu")
        if judged.config.memory != "none":
            raise RunError(f"The policy of {config.policy} has memory, so single steps cannot judge it.")
        if judged.task.specs.to(cpu) != self.task.specs.to(cpu):
            raise RunError(
                f"{config.policy} was trained on {judged.task.name}, which {config.env} is unlike."
            )
        self.actions = RelaxedActions(self.task.action_spec)
        width = self.trunk.out_features + self.actions.reals + self.actions.logits
        critic = ActionCritic(self.make_mlp(width, 1))
        # The judged policy has its own trunk, so its action is worked out before the loss.
        keys = dataclasses.replace(KEYS, next_observation="next_action", next_action_mask=None)
        self.loss = FQELoss(nn.Identity(), critic, gamma=config.gamma, keys=keys)
        self.actor_policy = Policy(self.trunk, critic, self.actions, "mode")
        self.register_buffer("unit", torch.ones(()))
        self.to(config.device)
        self.optimizer = self.make_optimizer([*critic.parameters(), *self.trunk.parameters()])

    def _make_task(self) -> Task:
        return Task.of(self.config, specs=None if self.config.env else self._judged_specs)

    def source(self) -> Source:
        source = Recorded(self, self.config.batch_size)
        # Values are learned in a unit of about their size.
        horizon = 1 / max(1 - self.config.gamma, len(source.returns) / len(source.dataset))
        self.unit.fill_(horizon * float(source.dataset.column(("next", "reward")).abs().mean()) or 1.0)
        return source

    def phase(self) -> None:
        """The update calls another run's policy, of which nothing is known."""

    @torch.no_grad()
    def _chosen(self, steps: TensorDict) -> Any:
        state = steps.select("observation", "action_mask", strict=False)
        state.set("is_init", torch.zeros(state.shape, dtype=torch.bool, device=self.unit.device))
        return self.actions.from_env(self.behaviour(state).get("action"))

    def inputs(self, batch: TensorDict, reward: Tensor) -> TensorDict:
        return super().inputs(batch, reward / self.unit).set("next_action", self._chosen(batch.get("next")))

    def learn(self, inputs: TensorDict) -> tuple[LossOutput, Metrics]:
        output = self.loss(inputs)
        metrics = output.metrics | {"q": output.metrics["q"] * self.unit}
        return output, metrics | {"grad_norm": self.optimizer.step(output.loss)}

    def policy(self) -> nn.Module:
        raise RunError(f"An fqe run learns no policy. It judges that of {self.config.policy}.")

    @torch.no_grad()
    def start_values(self) -> Tensor:
        """The estimated return from the first step of each episode in the dataset."""
        values = []
        for slices in open_dataset(self, unit=_FIRST_STEPS, sampler=WithoutReplacement(), batch_size=1024):
            steps = slices[:, 0].to(self.config.device)
            values.append(self.loss.critic(self.trunk(steps)[0], self._chosen(steps)).squeeze(-1))
        return torch.cat(values) * self.unit

    def evaluate(self, episodes: int, seed: int) -> list[float]:
        """Estimates for that many of the dataset's episodes. No env is stepped."""
        return self.start_values()[:episodes].tolist()
