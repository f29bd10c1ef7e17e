"""The passes of a wide ReLU network through torch's kernels, on processors where those beat NumPy's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from rl_objectives.nn.mlp import MLP

from .dense import Array, Dense, Gradients, Passes

_WIDE = 128
_gate = torch.ops.aten.threshold_backward.grad_input


def fastest_dense(network: MLP) -> Passes:
    """Torch's MKL is faster than NumPy's OpenBLAS on Intel's processors, and slower on AMD's."""
    layers: list[Any] = list(network.layers)
    wide = any(min(layer.weight.shape[-2:]) >= _WIDE for layer in layers[::2])
    relu = all(type(layer) is torch.nn.ReLU for layer in layers[1::2])
    on_intel = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
    return (WideDense if wide and relu and on_intel and torch.backends.mkl.is_available() else Dense)(network)


class WideDense(Passes):
    """An ensemble's members go one by one, so that each fits the cache."""

    def _forward(self, x: Array) -> Array:
        self._input = from_numpy(x.T)
        for layers, outputs in zip(self._members, self._outputs, strict=True):
            rows = self._input
            for (weight, bias), output in zip(layers, outputs, strict=True):
                rows = torch.addmm(bias, rows, weight, out=output)
                if output is not outputs[-1]:
                    rows.relu_()
        return self._result

    def backward(self, slope: Array, gradients: Gradients | None) -> Array:
        slopes = from_numpy(slope.reshape(-1, *slope.shape[-2:])).mT
        if gradients is None:
            by_input = torch.stack([self._by_input(*each) for each in enumerate(slopes)]).mT.numpy()
            return by_input if slope.ndim == 3 else by_input[0]
        targets = self._by_member([[from_numpy(gradients.of[p]) for p in pair] for pair in self._parameters])
        for layers, outputs, into, rows in zip(self._members, self._outputs, targets, slopes, strict=True):
            for depth in reversed(range(len(layers))):
                x = outputs[depth - 1] if depth else self._input
                torch.mm(x.T, rows, out=into[depth][0])
                torch.mv(rows.T, self._ones, out=into[depth][1])
                if depth:
                    rows = torch.mm(rows, layers[depth][0].T, out=self._slopes[depth - 1])
                    _gate(rows, x, 0, grad_input=rows)
        return slope

    def _by_input(self, member: int, slope: Tensor) -> Tensor:
        """Rows without a slope are left out. Under a minimum over members, most have none."""
        layers, outputs = self._members[member], self._outputs[member]
        kept = from_numpy(np.flatnonzero(slope.numpy().any(1)))
        rows = slope.index_select(0, kept)
        for depth in reversed(range(1, len(layers))):
            rows = torch.mm(rows, layers[depth][0].T, out=self._slopes[depth - 1][: len(kept)])
            _gate(rows, outputs[depth - 1].index_select(0, kept), 0, grad_input=rows)
        return torch.zeros(self._input.shape).index_copy_(0, kept, rows @ layers[0][0].T)

    def _by_member(self, layers: list[list[Tensor]]) -> list[list[tuple[Tensor, Tensor]]]:
        """Each member's weights as `[inputs, outputs]`, with their biases."""
        if layers[0][0].ndim == 2:
            return [[(weight.T, bias) for weight, bias in layers]]
        return [[(weight[i], bias[i, 0]) for weight, bias in layers] for i in range(len(layers[0][0]))]

    def _lay_out(self, rows: int) -> None:
        self._members = self._by_member([[each.detach() for each in pair] for pair in self._parameters])
        *widths, last = (len(bias) for _, bias in self._members[0])
        results = torch.empty(len(self._members), rows, last)
        self._outputs = [[*(torch.empty(rows, width) for width in widths), result] for result in results]
        self._slopes, self._ones = [torch.empty(rows, width) for width in widths], torch.ones(rows)
        self._result = results.mT.numpy() if self._parameters[0][0].ndim == 3 else results[0].T.numpy()
