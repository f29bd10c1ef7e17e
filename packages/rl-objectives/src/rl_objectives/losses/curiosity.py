"""Curiosity by random network distillation."""

from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn

from ..shapes import per_step, require_same_shape
from .base import Loss, LossOutput
from .steps import Steps


class RNDLoss(Loss):
    """Trains `predictor` to match the fixed, random `target` on next observations (Burda et al., 2019).

    The error stays high on unfamiliar observations, which makes it an exploration bonus. It is also the
    priority. Standardise the observations first, for instance with `RunningMoments`.
    """

    def __init__(self, predictor: nn.Module, target: nn.Module, **options: Any) -> None:
        super().__init__(**options)
        self.predictor, self.target = predictor, target.requires_grad_(False)

    def novelty(self, observation: Any) -> Tensor:
        """The mean squared error over the networks' last dimension."""
        prediction, target = self.predictor(observation), self.target(observation).detach()
        require_same_shape(prediction=prediction, target=target)
        return (prediction - target).square().mean(-1)

    def forward(self, batch: TensorDictBase) -> LossOutput:
        steps = Steps(batch, self.keys)
        error = per_step("The novelty", self.novelty(steps.observation(following=True)), steps.shape)
        return self._output(steps, "rnd_loss", error, error)
