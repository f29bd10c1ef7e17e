"""A plain `nn.Sequential` of the user's, with the widths of its layers as a setting that can evolve."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from rl_specs import Spec

from ..config import plugins

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@torch.no_grad()
def resized(spec: Spec, network: str, widths: Sequence[int], **options: Any) -> nn.Sequential:
    """An encoder: the `nn.Sequential` that `network(spec, **options)` makes, with other `widths`.

    `network` is `file.py:function`, and `widths` has a number for each linear and convolutional layer.
    A layer whose sizes stay keeps its first weights.
    """
    made = plugins.load(network)(spec, **options)
    if not isinstance(made, nn.Sequential):
        raise TypeError(f"{network} gives a {type(made).__name__}, not an nn.Sequential")
    if (count := sum(type(each) in (nn.Linear, *_CONVOLUTIONS) for each in made)) != len(widths):
        raise ValueError(
            f"{network} has {count} linear and convolutional layers, but {len(widths)} widths are given"
        )
    layers, remaining, x = [], iter(widths), spec.zero((2,))
    for layer in made:
        layers.append(
            _fitted(layer, x.shape, next(remaining) if type(layer) in (nn.Linear, *_CONVOLUTIONS) else 0)
        )
        x = layers[-1].eval()(x)
    return nn.Sequential(*layers)


def _fitted(layer: Any, shape: torch.Size, width: int) -> nn.Module:
    """For inputs of that `shape`."""
    kind = type(layer)
    if kind is nn.Linear and (layer.in_features, layer.out_features) != (shape[-1], width):
        return nn.Linear(shape[-1], width, layer.bias is not None)
    if kind in _CONVOLUTIONS and (layer.in_channels, layer.out_channels) != (shape[1], width):
        same = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
        return kind(shape[1], width, *same, layer.bias is not None, layer.padding_mode)
    if kind in _BATCH_NORMS:
        return kind(shape[1], layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
    if kind is nn.LayerNorm:
        return kind(shape[-len(layer.normalized_shape) :], layer.eps, layer.elementwise_affine)
    return layer
