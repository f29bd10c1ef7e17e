"""One gradient step: backward pass, clipping and Adam."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class Optimizer:
    """Steps `parameters` alone: no gradient is computed for other leaves of a loss's graph."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        *,
        lr: float,
        max_grad_norm: float | None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        self.parameters = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        self._lr, self._max_grad_norm = lr, max_grad_norm
        self._adam = torch.optim.Adam(self.parameters, lr=lr, betas=betas, eps=eps, fused=True)

    def step(self, loss: Tensor) -> Tensor:
        """Returns the norm of the gradient before clipping."""
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            # The fused kernel reads raw memory, so a gradient must be laid out like its parameter.
            parameter.grad = gradient.contiguous()
        used: list[Any] = [parameter.grad for parameter in self.parameters]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(used)))
        if self._max_grad_norm is not None:
            # Fused Adam divides the gradients by this attribute as it reads them, as for mixed precision.
            self._adam.grad_scale = (norm / self._max_grad_norm).clamp_(min=1.0)  # type: ignore[attr-defined]
        self._adam.step()
        return norm

    def scale_lr(self, factor: float) -> None:
        self._adam.param_groups[0]["lr"] = self._lr * factor

    def state_dict(self) -> dict[str, Any]:
        """The moments. Settings are not saved: they come from the config."""
        return {str(index): moments for index, moments in self._adam.state_dict()["state"].items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        moments = {int(index): value for index, value in state.items()}
        self._adam.load_state_dict(self._adam.state_dict() | {"state": moments})
