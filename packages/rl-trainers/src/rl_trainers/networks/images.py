"""The networks for images, in their usual sizes or in those that the settings give."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn

from rl_objectives.nn import ConvNet, ImpalaResNet, Residual

from ..errors import RunError
from .widths import Joined

ImageNetwork = Literal["conv", "impala"]
IMAGE_SIZES = ("channels", "kernels", "strides", "resnet_blocks", "image_features")

_SMALLEST_FOR_DQN_NET = 36
_DQN = {"channels": (32, 64, 64), "kernels": (8, 4, 3), "strides": (4, 2, 1), "image_features": 512}
_SMALL = {"channels": (16,), "kernels": (3,), "strides": (1,), "image_features": 128}
_IMPALA = {"channels": (16, 32, 32), "resnet_blocks": 2, "image_features": 256}


def image_network(
    shape: tuple[int, int, int], kind: ImageNetwork, **given: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """The network, and the sizes that it has. `given` are among `IMAGE_SIZES`; None is the usual size."""
    usual: dict[str, Any] = (
        _IMPALA if kind == "impala" else _DQN if min(shape[1:]) >= _SMALLEST_FOR_DQN_NET else _SMALL
    )
    sizes = {name: given.get(name) or value for name, value in usual.items()}
    channels, features = sizes["channels"], sizes["image_features"]
    network: ConvNet | ImpalaResNet
    if kind == "impala":
        network = ImpalaResNet(shape, channels, features)
        if sizes["resnet_blocks"] != usual["resnet_blocks"]:
            network.layers = _with_blocks(network.layers, sizes["resnet_blocks"])
    else:
        for name, further in (("kernels", 3), ("strides", 1)):
            if len(given.get(name) or ()) > len(channels):
                raise RunError(
                    f"There are more {name}, {list(sizes[name])}, than channels, {list(channels)}."
                )
            sizes[name] = (*sizes[name], *[further] * len(channels))[: len(channels)]
        try:
            network = ConvNet(shape, channels, sizes["kernels"], sizes["strides"], features)
        except ValueError as error:
            raise RunError(str(error)) from None
    _note_flattening(network.layers, shape)
    return network, sizes


def _with_blocks(layers: nn.Sequential, blocks: int) -> nn.Sequential:
    """Each stage is a convolution, a pooling and then its residual blocks."""
    kept = nn.Sequential()
    for layer in layers:
        if not isinstance(layer, Residual):
            kept.append(layer)
        if isinstance(layer, nn.MaxPool2d):
            convolution: Any = kept[-2]
            kept.extend(_block(convolution.out_channels) for _ in range(blocks))
    return kept


def _block(width: int) -> nn.Module:
    first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
    return Residual(nn.ReLU(), first, nn.ReLU(), second)


@torch.no_grad()
def _note_flattening(layers: Any, shape: Sequence[int]) -> None:
    """Tells the dense layer that its inputs are planes of rows. Last come flatten, dense and activation."""
    _, planes, height, width = nn.Sequential(*list(layers)[:-3])(torch.zeros(1, *shape)).shape
    layers[-2].in_features = planes * (height * Joined(width))
