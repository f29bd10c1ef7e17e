"""Encoders that turn images and structured observations into feature vectors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .mlp import Activation, Residual, make_activation


class _ImageEncoder(nn.Module):
    """Convolutions, then an optional dense layer. uint8 input is scaled to [0, 1]."""

    def __init__(
        self,
        in_shape: Sequence[int],
        layers: list[nn.Module],
        flat_features: int,
        out_features: int | None,
        activation: Activation,
    ) -> None:
        super().__init__()
        self.in_shape, self.out_features = tuple(in_shape), out_features or flat_features
        dense = [nn.Linear(flat_features, out_features), make_activation(activation)] if out_features else []
        self.layers = nn.Sequential(*layers, nn.Flatten(), *dense)

    def forward(self, image: Tensor) -> Tensor:
        rank = len(self.in_shape)
        if image.shape[-rank:] != self.in_shape:
            raise ValueError(
                f"Found images of shape {list(image.shape)}, but they must end in {list(self.in_shape)}."
            )
        x = image.reshape(-1, *self.in_shape)
        if rank == 3 and x.is_cpu:
            # With the channels last in memory, a CPU's convolutions take about 60% of the time.
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        if not x.is_floating_point():
            x = x.to(next(self.parameters()).dtype)
        if image.dtype == torch.uint8:
            x = x.div_(255)
        return self.layers(x).reshape(*image.shape[:-rank], self.out_features)


class ConvNet(_ImageEncoder):
    """Convolutions over images `[*batch, channels, height, width]`, giving `[*batch, out_features]`.

    The defaults are DQN's network (Mnih et al., 2015). uint8 input is scaled to [0, 1].

    Args:
        in_shape: The shape of one image. With a depth before the height, the convolutions are 3-D.
        channels: The output channels of each convolution.
        kernels, strides: Those of each convolution: one number, or one for each spatial dimension.
        out_features: The width of a dense layer at the end. None leaves it out.
        activation: As in `MLP`.
        padding: That of all the convolutions.
    """

    def __init__(
        self,
        in_shape: Sequence[int],
        channels: Sequence[int] = (32, 64, 64),
        kernels: Sequence[Any] = (8, 4, 3),
        strides: Sequence[Any] = (4, 2, 1),
        out_features: int | None = 512,
        activation: Activation = "relu",
        *,
        padding: Any = 0,
    ) -> None:
        if len(in_shape) not in (3, 4):
            raise ValueError(
                f"in_shape is {list(in_shape)}, but needs channels and 2 or 3 spatial dimensions."
            )
        if not len(channels) == len(kernels) == len(strides):
            raise ValueError(
                f"channels {channels}, kernels {kernels} and strides {strides} differ in length."
            )
        convolution = nn.Conv2d if len(in_shape) == 3 else nn.Conv3d
        depth, *size = in_shape
        layers: list[nn.Module] = []
        for width, kernel, stride in zip(channels, kernels, strides, strict=True):
            layer = convolution(depth, width, kernel, stride, padding)
            axes = zip(size, layer.kernel_size, layer.stride, map(int, layer.padding), strict=True)
            depth, size = width, [(n + 2 * p - k) // s + 1 for n, k, s, p in axes]
            if min(size) < 1:
                raise ValueError(
                    f"Images of {list(in_shape)} are too small for kernels {kernels} and strides {strides}."
                )
            layers += [layer, make_activation(activation)]
        super().__init__(in_shape, layers, depth * math.prod(size), out_features, activation)


class ImpalaResNet(_ImageEncoder):
    """IMPALA's residual network (Espeholt et al., 2018) over `[*batch, channels, height, width]`.

    Each entry of `channels` makes a stage: a convolution, pooling to half the size, and two residual blocks.
    `in_shape`, `out_features`, `activation` and the scaling of uint8 are as in `ConvNet`.
    """

    def __init__(
        self,
        in_shape: Sequence[int],
        channels: Sequence[int] = (16, 32, 32),
        out_features: int | None = 256,
        activation: Activation = "relu",
    ) -> None:
        if len(in_shape) != 3:
            raise ValueError(f"in_shape is {list(in_shape)}, but needs channels, height and width.")

        def half_block(width: int) -> list[nn.Module]:
            return [make_activation(activation), nn.Conv2d(width, width, 3, padding=1)]

        depth, *size = in_shape
        layers: list[nn.Module] = []
        for width in channels:
            layers += [nn.Conv2d(depth, width, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)]
            layers += [Residual(*half_block(width), *half_block(width)) for _ in range(2)]
            depth, size = width, [(n + 1) // 2 for n in size]
        layers.append(make_activation(activation))
        super().__init__(in_shape, layers, depth * math.prod(size), out_features, activation)


class MultiInput(nn.Module):
    """Encodes each named entry of a dict or TensorDict, and joins the features in the order given.

    `encoders` maps each name to a module that has `out_features`. For nested observations, an encoder can be
    a `MultiInput` itself.
    """

    def __init__(self, encoders: Mapping[Any, nn.Module]) -> None:
        super().__init__()
        # A list, since observations may have names that a ModuleDict refuses, such as "keys" or "a.b".
        self.names, self.encoders = list(encoders), nn.ModuleList(encoders.values())
        widths: list[Any] = [encoder.out_features for encoder in self.encoders]
        self.out_features: int = sum(widths)

    def forward(self, observation: Any) -> Tensor:
        pairs = zip(self.names, self.encoders, strict=True)
        return torch.cat([encoder(observation[name]) for name, encoder in pairs], -1)
