"""Distributions over real vectors. The last dimension is the action's."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .distribution import Distribution, Shape, require_action_shape

_LOG_ROOT_TAU = 0.5 * math.log(2 * math.pi)


class Delta(Distribution):
    """All the mass at `value`: a deterministic policy. Its entropy counts as 0."""

    def __init__(self, value: Tensor) -> None:
        self.value = value

    @property
    def mode(self) -> Tensor:
        return self.value

    def sample(self, shape: Shape = ()) -> Tensor:
        return self.rsample(shape).detach()

    def rsample(self, shape: Shape = ()) -> Tensor:
        return self.value.expand(*shape, *self.value.shape) if shape else self.value

    def log_prob(self, action: Tensor) -> Tensor:
        require_action_shape(action, self.value.shape)
        return (action == self.value).all(-1).to(self.value.dtype).log()

    def entropy(self) -> Tensor:
        return self.value.new_zeros(self.value.shape[:-1])


class Normal(Distribution):
    """Independent normals. `scale` has the shape of `loc`, or of its trailing dimensions.

    With `noise`, a sample lies that many deviations from `loc`, instead of a random number of them.
    """

    def __init__(self, loc: Tensor, scale: Tensor, noise: Tensor | None = None) -> None:
        self.loc, self.scale, self._given_noise = loc, scale, noise

    @property
    def mode(self) -> Tensor:
        return self.loc

    def _noise(self, shape: Shape) -> Tensor:
        if self._given_noise is not None:
            return self._given_noise.expand(*shape, *self.loc.shape)
        return torch.randn((*shape, *self.loc.shape), dtype=self.loc.dtype, device=self.loc.device)

    def _nll_terms(self, z: Tensor) -> Tensor:
        """Minus the log-density of each dimension at `z` deviations from `loc`, less the constant."""
        return torch.addcmul(self.scale.log(), z, z, value=0.5)

    def sample(self, shape: Shape = ()) -> Tensor:
        return self.rsample(shape).detach()

    def rsample(self, shape: Shape = ()) -> Tensor:
        return torch.addcmul(self.loc, self.scale, self._noise(shape))

    def log_prob(self, action: Tensor) -> Tensor:
        require_action_shape(action, self.loc.shape)
        return -_LOG_ROOT_TAU * action.shape[-1] - self._nll_terms((action - self.loc) / self.scale).sum(-1)

    def entropy(self) -> Tensor:
        return (self.scale.log() + (0.5 + _LOG_ROOT_TAU)).expand_as(self.loc).sum(-1)


class TanhNormal(Normal):
    """A normal squashed into [-1, 1]. `entropy` is an estimate from one sample."""

    _drawn: tuple[Tensor, Tensor, Tensor] | None = None

    @property
    def mode(self) -> Tensor:
        return self.loc.tanh()

    def rsample(self, shape: Shape = ()) -> Tensor:
        z = self._noise(shape)
        raw = torch.addcmul(self.loc, self.scale, z)
        action = raw.tanh()
        # Scoring this very tensor needs no inverse, and keeps its gradient where tanh saturates.
        self._drawn = action, raw, z
        return action

    def _unsquash(self, action: Tensor) -> Tensor:
        """The likeliest of the values whose tanh rounds to `action`. At ±1 they reach to infinity."""
        spacing = torch.finfo(action.dtype).eps / 2
        inside = action.clamp(spacing - 1, 1 - spacing)
        fixed = inside.detach()
        raw = self.loc.detach().clamp((fixed - spacing).atanh(), (fixed + spacing).atanh())
        if action.requires_grad:
            exact = inside.atanh()
            return raw + (exact - exact.detach())
        return raw

    def log_prob(self, action: Tensor) -> Tensor:
        if self._drawn is not None and action is self._drawn[0]:
            _, raw, z = self._drawn
        else:
            require_action_shape(action, self.loc.shape)
            raw = self._unsquash(action)
            z = (raw - self.loc) / self.scale
        # log(1 - tanh(x)^2) = 2 log 2 + 2 x - 2 log(1 + exp(2 x)), which is finite for any x.
        cost = self._nll_terms(z).add(raw.sub(F.softplus(raw, beta=2), alpha=2), alpha=2)
        return -(_LOG_ROOT_TAU + 2 * math.log(2)) * action.shape[-1] - cost.sum(-1)

    def entropy(self) -> Tensor:
        fresh = TanhNormal(self.loc, self.scale)
        return -fresh.log_prob(fresh.rsample())


class TruncatedNormal(Normal):
    """A normal restricted to [`low`, `high`]. A `loc` outside is moved to the bound, so squash it first."""

    def __init__(
        self, loc: Tensor, scale: Tensor, low: float | Tensor = -1.0, high: float | Tensor = 1.0
    ) -> None:
        self.low = torch.as_tensor(low, dtype=loc.dtype, device=loc.device)
        self.high = torch.as_tensor(high, dtype=loc.dtype, device=loc.device)
        super().__init__(loc.clamp(self.low, self.high), scale)
        self._z_low, self._z_high = (self.low - self.loc) / scale, (self.high - self.loc) / scale
        # With `loc` inside, the two erf values have opposite signs, and their difference loses no precision.
        self._erf_low = torch.erf(self._z_low / math.sqrt(2))
        self._mass = (torch.erf(self._z_high / math.sqrt(2)) - self._erf_low) / 2

    def rsample(self, shape: Shape = ()) -> Tensor:
        uniform = torch.rand((*shape, *self.loc.shape), dtype=self.loc.dtype, device=self.loc.device)
        edge = 1 - torch.finfo(uniform.dtype).eps
        z = torch.addcmul(self._erf_low, uniform, self._mass, value=2).clamp(-edge, edge).erfinv()
        return torch.addcmul(self.loc, self.scale, z, value=math.sqrt(2)).clamp(self.low, self.high)

    def log_prob(self, action: Tensor) -> Tensor:
        return super().log_prob(action) - self._mass.log().sum(-1)

    def entropy(self) -> Tensor:
        low, high = (z * (-0.5 * z * z - _LOG_ROOT_TAU).exp() for z in (self._z_low, self._z_high))
        return super().entropy() + (self._mass.log() + (low - high) / (2 * self._mass)).sum(-1)
