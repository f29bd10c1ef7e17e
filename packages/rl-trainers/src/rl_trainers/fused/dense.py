"""An MLP's forward and backward pass in NumPy. Arrays are `[features, rows]`, which suits narrow layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_objectives.nn import MLP

Array = np.ndarray


def is_plain(network: Any) -> bool:
    """Whether `network` is only float32 linear layers on the CPU, with tanh or ReLU between them."""
    if type(network) is not MLP or "forward" in vars(network):
        return False
    linear, between = list(network.layers)[::2], list(network.layers)[1::2]
    return (
        len(linear) > len(between)
        and all(type(layer) is nn.Linear and layer.bias is not None for layer in linear)
        and {type(layer) for layer in between} in ({nn.Tanh}, {nn.ReLU}, set())
        and all(p.is_cpu and p.dtype == torch.float32 and p.requires_grad for p in network.parameters())
        and not any(part._forward_hooks or part._forward_pre_hooks for part in network.modules())
    )


class Dense:
    """Views of a plain network's parameters, which follow all changes that are made in place."""

    def __init__(self, network: MLP) -> None:
        self._linear: list[Any] = list(network.layers)[::2]
        self._tanh = any(type(layer) is nn.Tanh for layer in network.layers)
        self._views = [(view(layer.weight), view(layer.bias)[:, None]) for layer in self._linear]

    def forward(self, x: Array) -> list[Array]:
        """The input of each layer, and last the output."""
        values = [x]
        for depth, (weight, bias) in enumerate(self._views, 1):
            x = weight @ x
            x += bias
            if depth < len(self._views):
                x = np.tanh(x, out=x) if self._tanh else np.maximum(x, 0, out=x)
            values.append(x)
        return values

    def backward(self, values: list[Array], slope: Array, gradients: Mapping[Tensor, Array]) -> None:
        """Writes each parameter's gradient, given the loss's `slope` at the output. Uses up `values`."""
        ones = np.ones(slope.shape[1], np.float32)
        for depth in reversed(range(len(self._views))):
            layer, weight, x = self._linear[depth], self._views[depth][0], values[depth]
            np.matmul(slope, x.T, out=gradients[layer.weight])
            np.matmul(slope, ones, out=gradients[layer.bias])
            if depth:
                # NumPy's matmul has no fast kernel for an inner dimension of 1.
                slope = weight.T @ slope if len(weight) > 1 else weight.T * slope
                slope *= np.subtract(1, np.square(x, out=x), out=x) if self._tanh else x > 0


def view(tensor: Tensor) -> Array:
    return tensor.detach().numpy()
