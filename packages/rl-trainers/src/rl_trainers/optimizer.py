"""One gradient step: backward pass, accumulation, the mean over learners, clipping and the update rule."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import learners
from .update_rules import LeanAdam, make_rule


class Optimizer:
    """Steps `parameters` alone: no gradient is computed for other leaves of a loss's graph."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        *,
        lr: float,
        max_grad_norm: float | None,
        rule: str = "adam",
        options: Mapping[str, Any] | None = None,
        accumulate: int = 1,
        **adam: Any,
    ) -> None:
        self.parameters = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        self.lr, self.max_grad_norm = lr, max_grad_norm
        self._lr_factor, self._accumulate, self._pending = 1.0, accumulate, 0
        self._rule = make_rule(rule, self.parameters, lr, options or {}, adam)
        self._held_lr: tuple[float, Tensor] | None = None

    def add(self, loss: Tensor) -> None:
        """Adds to the gradient of the next `step`, for a batch that is worked through in parts."""
        loss.backward(inputs=self.parameters)

    def step(self, loss: Tensor | None = None) -> Tensor:
        """Ends one batch; each `accumulate` of them move the weights. Returns the norm before clipping."""
        if loss is not None:
            self.add(loss)
        gradients = self._gradients()
        self._pending += 1
        learners.average(gradients)
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if self._pending > 1:
            norm = norm / self._pending
        if self._pending >= self._accumulate:
            self._apply(gradients, norm)
        return norm

    @property
    def _takes_gradients(self) -> bool:
        """Whether `_step_by` can stand in for `step`."""
        return isinstance(self._rule, LeanAdam) and self._accumulate == 1 and learners.count() == 1

    def _step_by(self, gradients: list[Tensor], norm: float) -> None:
        """Moves the weights on the CPU by gradients that were found without autograd, and have that norm."""
        clipped = self.max_grad_norm is not None and norm > self.max_grad_norm
        excess = torch.tensor(norm / self.max_grad_norm) if self.max_grad_norm and clipped else None
        self._rule.step(gradients, self.lr * self._lr_factor, excess)

    def _gradients(self) -> list[Any]:
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return [parameter.grad for parameter in self.parameters]

    def _apply(self, gradients: list[Tensor], norm: Tensor) -> None:
        if self._pending > 1:
            torch._foreach_div_(gradients, self._pending)
        excess = None if self.max_grad_norm is None else (norm / self.max_grad_norm).clamp_(min=1.0)
        lr = self.lr * self._lr_factor if self._held_lr is None else self._hold_lr()
        self._rule.step(gradients, lr, excess)
        self._pending = 0
        for parameter in self.parameters:
            parameter.grad = None

    def _hold_lr(self) -> Tensor:
        """Later steps read the learning rate from this tensor, so it can change under a CUDA graph."""
        lr = self.lr * self._lr_factor
        held, tensor = self._held_lr or (None, self.parameters[0].new_zeros(()))
        self._held_lr = lr, tensor if lr == held else tensor.fill_(lr)
        return tensor

    def _scale_lr(self, factor: float) -> None:
        self._lr_factor = factor

    def state_dict(self) -> dict[str, Any]:
        """The moments and any gradient that waits. Settings are not saved: they come from the config."""
        gradients = self._gradients() if self._pending else None
        return {"moments": self._rule.state_dict(), "pending": self._pending, "gradients": gradients}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rule.load_state_dict(state["moments"])
        self._pending = state["pending"]
        for index, parameter in enumerate(self.parameters):
            parameter.grad = state["gradients"][index].to(parameter, copy=True) if self._pending else None
