"""Layers that explore through noise which stays fixed until it is drawn again."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..shapes import require_same_shape


class NoisyLinear(nn.Linear):
    """A linear layer with learned, factorised weight noise (Fortunato et al., 2018); plain in eval mode.

    It maps `in_features` to `out_features`. The noise's scale starts at `sigma / sqrt(in_features)`.
    """

    in_noise: Tensor
    out_noise: Tensor

    def __init__(self, in_features: int, out_features: int, sigma: float = 0.5) -> None:
        super().__init__(in_features, out_features)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, sigma / math.sqrt(in_features)))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, sigma / math.sqrt(in_features)))
        self.register_buffer("in_noise", torch.empty(in_features))
        self.register_buffer("out_noise", torch.empty(out_features))
        self.resample()

    def resample(self) -> None:
        """Draws new noise. Call it outside any pair of forward and backward passes."""
        for noise in (self.in_noise, self.out_noise):
            torch.copysign(noise.normal_().abs().sqrt_(), noise, out=noise)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        weight = torch.addcmul(self.weight, self.weight_sigma, torch.outer(self.out_noise, self.in_noise))
        return F.linear(x, weight, torch.addcmul(self.bias, self.bias_sigma, self.out_noise))


class GSDE(nn.Module):
    """Generalised state-dependent exploration (Raffin et al., 2021): noise that is linear in the features.

    Act with `loc + gsde.noise(features)`, and score actions with `Normal(loc, gsde(features))`.

    It maps `in_features` to noise for `actions` dimensions, through a random matrix for each of `num_envs`
    envs. The log of the matrices' deviation is learned, and starts at `log_scale`.
    """

    directions: Tensor

    def __init__(self, in_features: int, actions: int, *, num_envs: int = 1, log_scale: float = -2.0) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.full((in_features, actions), float(log_scale)))
        self.register_buffer("directions", torch.randn(num_envs, in_features, actions))

    def resample(self) -> None:
        """Draws a new noise matrix for each env."""
        self.directions.normal_()

    def forward(self, features: Tensor) -> Tensor:
        """The deviation of the noise at `[*batch, in_features]`, over all draws."""
        return (features.square() @ (2 * self.log_scale).exp() + 1e-6).sqrt()

    def noise(self, features: Tensor) -> Tensor:
        """The current noise at `[num_envs, in_features]`. With `num_envs=1`, any batch shares one matrix."""
        return (features.unsqueeze(-2) @ (self.directions * self.log_scale.exp()).squeeze(0)).squeeze(-2)


def resample_noise(network: nn.Module) -> None:
    """Draws new noise in every `NoisyLinear` and `GSDE` of `network`."""
    for module in network.modules():
        if isinstance(module, NoisyLinear | GSDE):
            module.resample()


class ConsistentDropout(nn.Module):
    """Dropout whose mask is recorded when acting and replayed when learning (Hausknecht and Wagener, 2022).

    A fresh mask in the update would change the log-probabilities although the weights had not moved.

    `p` is the chance that a unit is dropped.
    """

    def __init__(self, p: float = 0.1) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise ValueError(f"The dropout probability is {p}, but must be in [0, 1).")
        self.p = p

    def forward(self, x: Tensor, keep: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output and the mask of kept units. Given no mask, it draws one, or keeps all in eval mode."""
        if keep is None:
            if not self.training:
                return x, torch.ones_like(x, dtype=torch.bool)
            keep = torch.rand_like(x) >= self.p
        require_same_shape(x=x, keep=keep)
        return torch.where(keep, x / (1 - self.p), 0.0), keep
