"""Fully connected networks, alone or as an ensemble in one batched matrix product."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .normalization import BatchRenorm

Activation = str | Callable[[], nn.Module]
Network = TypeVar("Network", bound=nn.Module)

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "leaky_relu": nn.LeakyReLU,
}


def make_activation(activation: Activation) -> nn.Module:
    """An activation module from its name or its class."""
    if not isinstance(activation, str):
        return activation()
    if activation not in _ACTIVATIONS:
        raise ValueError(f"Unknown activation {activation!r}. Choose from {list(_ACTIVATIONS)}.")
    return _ACTIVATIONS[activation]()


class EnsembleLinear(nn.Module):
    """`ensemble` independent layers: `[ensemble, rows, in_features]` to `[ensemble, rows, out_features]`."""

    def __init__(self, in_features: int, out_features: int, ensemble: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(in_features)
        self.weight = nn.Parameter(torch.empty(ensemble, in_features, out_features).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(ensemble, 1, out_features).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class EnsembleLayerNorm(nn.Module):
    """Layer normalisation of `[ensemble, rows, features]`, with a gain and bias for each member."""

    def __init__(self, features: int, ensemble: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(ensemble, 1, features))
        self.bias = nn.Parameter(torch.zeros(ensemble, 1, features))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias, F.layer_norm(x, x.shape[-1:]), self.weight)


def _linear(ensemble: int | None) -> Callable[[int, int], nn.Module]:
    return nn.Linear if ensemble is None else partial(EnsembleLinear, ensemble=ensemble)


def _layer_norm(features: int, ensemble: int | None) -> nn.Module:
    return nn.LayerNorm(features) if ensemble is None else EnsembleLayerNorm(features, ensemble)


class _Stack(nn.Module):
    """Layers in a row. An ensemble's members all get the same input."""

    def __init__(self, layers: list[nn.Module], out_features: int, ensemble: int | None) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.out_features, self.ensemble = out_features, ensemble

    def forward(self, x: Tensor, *more: Tensor) -> Tensor:
        """Several inputs, such as an observation and an action, are joined along the last dimension."""
        if more:
            x = torch.cat((x, *more), -1)
        if self.ensemble is None:
            return self.layers(x)
        if x.ndim == 2:
            return self.layers(x.expand(self.ensemble, -1, -1))
        output = self.layers(x.reshape(-1, x.shape[-1]).expand(self.ensemble, -1, -1))
        return output.reshape(self.ensemble, *x.shape[:-1], self.out_features)


class MLP(_Stack):
    """A fully connected network, from `[*batch, in_features]` to `[*batch, out_features]`.

    Each hidden layer is linear, then dropout, layer norm and the activation.

    Args:
        hidden: The widths of the hidden layers.
        out_features: Without it, the last hidden layer is the output.
        activation: "relu", "tanh", "elu", "gelu", "silu", "mish", "leaky_relu", or a module's class.
        norm: "layer" for layer norm. "batch" puts `BatchRenorm` before every linear layer, as in CrossQ.
        dropout: The chance that a hidden unit is dropped.
        linear: A class to use for the linear layers, such as `NoisyLinear`.
        ensemble: Makes this many independent networks, and the output `[ensemble, *batch, out_features]`.
    """

    def __init__(
        self,
        in_features: int,
        hidden: Sequence[int],
        out_features: int | None = None,
        activation: Activation = "relu",
        *,
        norm: str | None = None,
        dropout: float = 0.0,
        linear: Callable[[int, int], nn.Module] | None = None,
        ensemble: int | None = None,
    ) -> None:
        widths = [in_features, *hidden, *([] if out_features is None else [out_features])]
        if min(widths) < 1 or (ensemble is not None and ensemble < 1):
            raise ValueError(f"Found widths {widths} and ensemble={ensemble}, but sizes must be positive.")
        if norm not in (None, "layer", "batch"):
            raise ValueError(f"Unknown norm {norm!r}. Choose from None, 'layer' and 'batch'.")
        if linear is not None and ensemble is not None:
            raise ValueError("An ensemble has its own linear layers. Give `linear` or `ensemble`, not both.")
        layers: list[nn.Module] = []
        for depth, width in enumerate(widths[1:]):
            if norm == "batch":
                layers.append(BatchRenorm(widths[depth], ensemble=ensemble))
            layers.append((linear or _linear(ensemble))(widths[depth], width))
            if depth < len(hidden):
                if dropout:
                    layers.append(nn.Dropout(dropout))
                if norm == "layer":
                    layers.append(_layer_norm(width, ensemble))
                layers.append(make_activation(activation))
        super().__init__(layers, widths[-1], ensemble)


class Residual(nn.Sequential):
    """A `Sequential` of the layers `args`, which adds their output to their input."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class SimBa(_Stack):
    """A network of `blocks` pre-norm residual blocks of `width` units (Lee et al., 2025).

    `in_features`, `out_features` and `ensemble` are as in `MLP`. Standardise its input first.
    """

    def __init__(
        self,
        in_features: int,
        width: int = 128,
        blocks: int = 2,
        out_features: int | None = None,
        *,
        ensemble: int | None = None,
    ) -> None:
        linear = _linear(ensemble)
        layers = [linear(in_features, width)]
        for _ in range(blocks):
            norm = _layer_norm(width, ensemble)
            layers.append(Residual(norm, linear(width, 4 * width), nn.ReLU(), linear(4 * width, width)))
        layers.append(_layer_norm(width, ensemble))
        if out_features is not None:
            layers.append(linear(width, out_features))
        super().__init__(layers, out_features or width, ensemble)


class QHead(nn.Module):
    """From `[*batch, in_features]` to action values `[*batch, actions]`.

    With `atoms`, it gives logits or quantiles `[*batch, actions, atoms]` instead. `dueling` adds a state
    value to centred advantages (Wang et al., 2016). `hidden` and other options go to `MLP`.
    """

    def __init__(
        self,
        in_features: int,
        actions: int,
        hidden: Sequence[int] = (),
        *,
        atoms: int | None = None,
        dueling: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.actions, self.atoms = actions, atoms
        self.advantage = MLP(in_features, hidden, actions * (atoms or 1), **options)
        self.value = MLP(in_features, hidden, atoms or 1, **options) if dueling else None

    def forward(self, x: Tensor) -> Tensor:
        output, value = self.advantage(x), self.value
        if self.atoms is None:
            return output if value is None else output + (value(x) - output.mean(-1, keepdim=True))
        output = output.unflatten(-1, (self.actions, self.atoms))
        return output if value is None else output + (value(x) - output.mean(-2)).unsqueeze(-2)


@torch.no_grad()
def init_orthogonal(network: Network, gain: float = math.sqrt(2), last_gain: float | None = None) -> Network:
    """Gives the linear and convolutional layers of `network` orthogonal weights and zero biases.

    The weights are scaled by `gain`, or in the last layer by `last_gain` if that is given. Returns `network`.
    """
    layers = [
        m for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d | nn.Conv3d | EnsembleLinear)
    ]
    for layer in layers:
        layer_gain = last_gain if last_gain is not None and layer is layers[-1] else gain
        for weight in layer.weight.unbind() if isinstance(layer, EnsembleLinear) else [layer.weight]:
            nn.init.orthogonal_(weight, layer_gain)
        if layer.bias is not None:
            layer.bias.zero_()
    return network
