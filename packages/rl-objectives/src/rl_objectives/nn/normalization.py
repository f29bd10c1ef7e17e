"""Normalisation by batch statistics and by running statistics."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class BatchRenorm(nn.Module):
    """Batch renormalisation (Ioffe, 2017) of the last dimension, over all the others.

    It is plain batch normalisation for the first `warmup` training calls. With `ensemble`, the first
    dimension holds the members, each with its own statistics. While `mask` is set to a bool tensor with one
    element for each row, only the true rows count towards the statistics.

    Args:
        features: The size of the last dimension.
        momentum: How far each training call moves the running statistics.
        max_r, max_d: Limits on the scale and the shift that correct a batch's statistics to the running ones.
        eps: Added to the variance.
    """

    running_mean: Tensor
    running_var: Tensor
    calls: Tensor

    def __init__(
        self,
        features: int,
        *,
        ensemble: int | None = None,
        momentum: float = 0.01,
        warmup: int = 10_000,
        max_r: float = 3.0,
        max_d: float = 5.0,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        shape = (1, features) if ensemble is None else (ensemble, 1, features)
        self.momentum, self.warmup, self.max_r, self.max_d, self.eps = momentum, warmup, max_r, max_d, eps
        self.mask: Tensor | None = None
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape))
        self.register_buffer("running_mean", torch.zeros(shape))
        self.register_buffer("running_var", torch.ones(shape))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        rows = x.reshape(*weight.shape[:-2], -1, x.shape[-1])
        if not self.training:
            scale = weight * (self.running_var + self.eps).rsqrt()
            return torch.addcmul(self.bias, rows - self.running_mean, scale).view(x.shape)
        mean = self._average(rows)
        centred = rows - mean
        var = self._average(centred * centred)
        deviation = (var + self.eps).sqrt()
        r, d = self._track(mean.detach(), var.detach(), deviation.detach())
        return torch.addcmul(torch.addcmul(self.bias, weight, d), centred, weight * r / deviation).view(
            x.shape
        )

    def _average(self, rows: Tensor) -> Tensor:
        if self.mask is None:
            return rows.mean(-2, keepdim=True)
        valid = torch.where(self.mask.reshape(-1, 1), rows, 0.0)
        return valid.sum(-2, keepdim=True) / self.mask.sum().clamp(min=1)

    def _track(self, mean: Tensor, var: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
        """Updates the running statistics. Returns the scale and shift from the batch's to the old ones."""
        running_deviation = (self.running_var + self.eps).sqrt()
        warm = self.calls >= self.warmup
        r = torch.where(warm, (deviation / running_deviation).clamp(1 / self.max_r, self.max_r), 1.0)
        d = torch.where(
            warm, ((mean - self.running_mean) / running_deviation).clamp(-self.max_d, self.max_d), 0.0
        )
        dtype = self.running_mean.dtype
        momentum = self.momentum if self.mask is None else self.mask.any().to(dtype) * self.momentum
        self.running_mean.lerp_(mean.to(dtype), momentum)
        self.running_var.lerp_(var.to(dtype), momentum)
        self.calls.add_(1)
        return r, d


class RunningMoments(nn.Module):
    """Standardises by the mean and variance of all that was given to `update`. Calling it changes nothing.

    The moments are kept in float64, for each element of the trailing `shape`.

    `eps` is added to the variance, and the result is clipped to ±`clip`, unless that is None.
    """

    count: Tensor
    mean: Tensor
    var: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(
        self, shape: int | Sequence[int] = (), *, clip: float | None = 10.0, eps: float = 1e-8
    ) -> None:
        super().__init__()
        self.shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.clip, self.eps = clip, eps
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(self.shape, dtype=torch.float64))
        self.register_buffer("var", torch.ones(self.shape, dtype=torch.float64))
        # The mean and 1 / deviation in the network's dtype, so that acting needs no conversions.
        self.register_buffer("centre", torch.zeros(self.shape))
        self.register_buffer("scale", torch.ones(self.shape))

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.centre) * self.scale
        return x if self.clip is None else x.clamp(-self.clip, self.clip)

    @torch.no_grad()
    def update(self, x: Tensor, mask: Tensor | None = None) -> None:
        """Adds `[*batch, *shape]` samples, or those of them where the `[*batch]` mask is true."""
        if x.shape[max(x.ndim - len(self.shape), 0) :] != self.shape:
            raise ValueError(
                f"Found samples of shape {list(x.shape)}, but they must end in {list(self.shape)}."
            )
        rows = x.reshape(-1, *self.shape).to(self.mean.dtype)
        if not len(rows):
            return
        if mask is None:
            var, mean = torch.var_mean(rows, 0, correction=0)
            share = len(rows) / self.count.add_(len(rows))
        else:
            # Picking out the rows would wait for a GPU.
            valid = mask.view(mask.shape + (1,) * (x.ndim - mask.ndim)).expand(x.shape).reshape(rows.shape)
            count = valid.sum() // math.prod(self.shape)
            mean = torch.where(valid, rows, 0.0).sum(0) / count.clamp(min=1)
            var = torch.where(valid, rows - mean, 0.0).square().sum(0) / count.clamp(min=1)
            share = count / self.count.add_(count).clamp(min=1)
        gap = mean - self.mean
        self.var.lerp_(var, share).add_(gap.square() * (share * (1 - share)))
        self.mean.add_(gap * share)
        self.centre.copy_(self.mean)
        self.scale.copy_((self.var + self.eps).rsqrt())
