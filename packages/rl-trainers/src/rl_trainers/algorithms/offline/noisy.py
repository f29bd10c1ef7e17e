"""A run's policy with a stated amount of noise, which gives every action a known probability."""

import math
import os
from typing import Any, Self

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_collectors import EpsilonGreedy, GaussianNoise
from rl_objectives.nn import MultiCategorical, masked

from ...core.trainer import Trainer
from ...errors import RunError
from ...networks.actions import Actions
from ..agent import Agent

_AT_BOUND = 1e-6


class Noisy(nn.Module):
    """Adds normal `noise`, in half-ranges, to continuous actions. With chance `epsilon` it acts at random."""

    def __init__(
        self, run: str | os.PathLike, checkpoint: int | str | None, epsilon: float, noise: float
    ) -> None:
        super().__init__()
        trainer = Trainer.load(run, device="cpu", checkpoint=checkpoint)
        agent = trainer.algorithm
        if not isinstance(agent, Agent) or agent.task.groups or trainer.name == "fqe":
            raise RunError(f"{run} is a run of {trainer.name}, but this needs one agent's policy in an env.")
        self.task, self.config, spec = agent.task, agent.config, agent.task.action_spec
        self.policy, self.actions = trainer.policy(), Actions(spec)
        self.epsilon, self.noise = epsilon, noise
        if not (0 <= epsilon <= 1 and 0 <= noise < math.inf):
            raise RunError(f"epsilon is {epsilon} and noise_scale {noise}; they need 0 to 1, and 0 or more.")
        if noise and not self.actions.reals:
            raise RunError(f"{self.task.name} has no continuous actions to add noise to. Use --epsilon.")
        if epsilon and not self.actions.bounded:
            raise RunError(f"{self.task.name} has unbounded actions, so none is uniform: use --noise-scale.")
        self.explorers: Any = nn.ModuleList([GaussianNoise(None, spec, noise)] if noise else [])
        self.explorers.append(EpsilonGreedy(None, spec, epsilon))
        self.scored = bool(noise or not self.actions.reals)
        """Without noise, a continuous action has no density."""

    def train(self, mode: bool = True) -> Self:
        """The noise is part of this policy, also in an evaluation."""
        return self

    def forward(self, state: TensorDict) -> TensorDict:
        state = self.policy(state)
        intended = state.get("action").clone()
        for explorer in self.explorers:
            explorer(state)
        return state.set("log_prob", self._score(state, intended)) if self.scored else state

    def log_prob(self, steps: TensorDict) -> Tensor:
        """Of the `action` in `steps`. One that was clipped to a bound has a probability, not a density."""
        return self._score(steps, self.policy(steps.copy()).get("action"))

    def _score(self, steps: TensorDict, intended: Any) -> Tensor:
        actions = self.actions
        real, choice = actions.apart(actions.from_env(steps.get("action")))
        centre, best = actions.apart(actions.from_env(intended))
        # The log-probabilities of the action if it was the policy's own, and if it was drawn at random.
        own = random = torch.zeros(steps.shape, device=actions.low.device)
        if real is not None and centre is not None:
            low, high = ((bound - actions.centre) / actions.radius for bound in (actions.low, actions.high))
            lowest, highest, z = (
                real <= low + _AT_BOUND,
                real >= high - _AT_BOUND,
                (real - centre) / self.noise,
            )
            density = -z.square() / 2 - math.log(self.noise * math.sqrt(2 * math.pi))
            tail = torch.special.log_ndtr(torch.where(lowest, z, -z))
            own = torch.where(lowest | highest, tail, density).sum(-1)
            random = torch.where(lowest | highest, -math.inf, -math.log(2)).sum(-1)
        if choice is not None and best is not None:
            choice, best = choice.reshape(*steps.shape, -1), best.reshape(*steps.shape, -1)
            legal = actions.legal(steps.get("action_mask", None))
            uniform = MultiCategorical(own.new_zeros(*steps.shape, actions.logits), actions.counts)
            legal = legal["choice"] if isinstance(legal, dict) else legal
            random = random + masked(uniform, legal).log_prob(choice)
            own = torch.where((choice == best).all(-1), own, -math.inf)
        chances = own.new_tensor([1 - self.epsilon, self.epsilon]).log()
        return torch.logaddexp(own + chances[0], random + chances[1])
