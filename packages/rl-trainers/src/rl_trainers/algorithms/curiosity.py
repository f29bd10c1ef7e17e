"""A reward for reaching unfamiliar observations, by random network distillation."""

from tensordict import TensorDict
from torch import Tensor, nn

from rl_objectives.losses import Keys, RNDLoss
from rl_objectives.nn import MLP, RunningMoments, init_orthogonal
from rl_specs import Spec

from ..core.algorithm import Metrics
from ..networks.encoder import Encoder
from ..networks.kinds import Entry
from ..optim.optimizer import Optimizer


class Curiosity(nn.Module):
    """Adds `weight` times the novelty of the next observation, in units of its long-run root mean square."""

    def __init__(self, spec: Spec, weight: float, device: str, entries: list[Entry] | None = None) -> None:
        super().__init__()
        self.weight = weight
        encoders = [Encoder(spec, normalize=True, images="conv", entries=entries) for _ in range(2)]
        predictor, target = (
            init_orthogonal(nn.Sequential(encoder, MLP(encoder.out_features, [64, 64], 32)))
            for encoder in encoders
        )
        self.loss = RNDLoss(predictor, target, keys=Keys(weight=None))
        self.moments = RunningMoments()
        self.to(device)
        self.optimizer = Optimizer(predictor.parameters(), lr=1e-3, max_grad_norm=None)

    def forward(self, batch: TensorDict) -> tuple[Tensor, Metrics]:
        """The bonus of each step. The predictor then learns from these steps."""
        output = self.loss(batch)
        self.optimizer.step(output.loss)
        self.moments.update(output.priority, batch.get("mask", None))
        typical = (self.moments.var + self.moments.mean.square()).sqrt().float().clamp(min=1e-12)
        return self.weight * output.priority / typical, output.metrics
