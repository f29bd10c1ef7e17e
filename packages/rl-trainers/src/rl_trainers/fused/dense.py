"""An MLP's forward and backward pass in NumPy.

Arrays are `[features, rows]`, which suits narrow layers, or `[members, features, rows]` in an ensemble.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_objectives.nn.mlp import MLP, EnsembleLinear

from ..optimizer import Optimizer

Array = np.ndarray


def is_plain(network: Any) -> bool:
    """Whether `network` is only float32 linear layers on the CPU, with tanh or ReLU between them."""
    if type(network) is not MLP or "forward" in vars(network):
        return False
    linear, between = list(network.layers)[::2], list(network.layers)[1::2]
    return (
        len(linear) > len(between)
        and all(type(layer) in (nn.Linear, EnsembleLinear) for layer in linear)
        and {type(layer) for layer in between} in ({nn.Tanh}, {nn.ReLU}, set())
        and all(p.is_cpu and p.dtype == torch.float32 for p in network.parameters())
        and not any(part._forward_hooks or part._forward_pre_hooks for part in network.modules())
    )


def view(tensor: Tensor) -> Array:
    return tensor.detach().numpy()


class Gradients:
    """One flat array with a part for each of an optimizer's parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, parameters = optimizer, optimizer.parameters
        sizes = [parameter.numel() for parameter in parameters]
        flat = torch.zeros(sum(sizes))
        self._tensors = [part.view_as(each) for part, each in zip(flat.split(sizes), parameters, strict=True)]
        self._flat, self.of = view(flat), dict(zip(parameters, map(view, self._tensors), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradients, (self._optimizer,)

    def step(self) -> float:
        """Moves the weights, and returns the norm before clipping."""
        norm = math.sqrt(self._flat @ self._flat)
        self._optimizer._step_by(self._tensors, norm)
        return norm


class Passes(ABC):
    """Computes on a plain network's own memory. A result lasts until the next `forward`."""

    def __init__(self, network: MLP) -> None:
        self._network = network
        self._parameters: list[Any] = [(layer.weight, layer.bias) for layer in list(network.layers)[::2]]
        self._layout: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # Copied views would no longer be views.
        return type(self), (self._network,)

    def forward(self, x: Array) -> Array:
        layout = [x.shape[-1], *(tensor.data_ptr() for pair in self._parameters for tensor in pair)]
        if layout != self._layout:
            self._layout = layout
            self._lay_out(x.shape[-1])
        return self._forward(x)

    @abstractmethod
    def backward(self, slope: Array, gradients: Gradients | None) -> Array:
        """From the slope at the last output, writes `gradients`. Without them, returns the input's."""

    @abstractmethod
    def _forward(self, x: Array) -> Array: ...

    @abstractmethod
    def _lay_out(self, rows: int) -> None:
        """Fresh memory for each pass would cost more in page faults than the pass itself."""


class Dense(Passes):
    def _forward(self, x: Array) -> Array:
        self._input = x
        for (weight, bias), output, zeros in zip(self._views, self._outputs, self._zeros, strict=True):
            x = np.matmul(weight, x, out=output)
            x += bias
            if output is not self._outputs[-1]:
                # NumPy's maximum is slow against a scalar.
                x = np.tanh(x, out=x) if self._tanh else np.maximum(x, zeros, out=x)
        return x

    def backward(self, slope: Array, gradients: Gradients | None) -> Array:
        for depth in reversed(range(len(self._views))):
            x, weight = (
                self._outputs[depth - 1] if depth else self._input,
                self._views[depth][0].swapaxes(-1, -2),
            )
            if gradients is not None:
                by_weight, by_bias = self._turned(*(gradients.of[each] for each in self._parameters[depth]))
                np.matmul(slope, x.swapaxes(-1, -2), out=by_weight)
                np.matmul(slope, self._ones, out=by_bias)
            if not depth:
                return weight @ slope if gradients is None else slope
            # NumPy's matmul has no fast kernel for an inner dimension of 1.
            product: Any = np.matmul if weight.shape[-1] > 1 else np.multiply
            slope = product(weight, slope, out=self._slopes[depth - 1])
            slope *= np.subtract(1, np.square(x, out=x), out=x) if self._tanh else x > 0
        return slope

    def _turned(self, weight: Array, bias: Array) -> tuple[Array, Array]:
        """A layer's arrays as `[..., outputs, inputs]` and `[..., outputs, 1]`."""
        return (weight, bias[:, None]) if weight.ndim == 2 else (weight.swapaxes(1, 2), bias.swapaxes(1, 2))

    def _lay_out(self, rows: int) -> None:
        self._tanh = any(type(layer) is nn.Tanh for layer in self._network.layers)
        self._views = [self._turned(view(weight), view(bias)) for weight, bias in self._parameters]
        shapes = [(*weight.shape[:-1], rows) for weight, _ in self._views]
        self._outputs, self._slopes = ([np.empty(shape, np.float32) for shape in shapes] for _ in range(2))
        self._zeros = [np.zeros(shape[-2:] * (not self._tanh), np.float32) for shape in shapes]
        self._ones = np.ones((rows, 1), np.float32)
