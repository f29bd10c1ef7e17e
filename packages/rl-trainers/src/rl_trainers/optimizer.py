"""One gradient step: backward pass, accumulation, the mean over learners, clipping and the update rule."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import learners
from .errors import RunError, unknown
from .lion import Lion

# LBFGS evaluates the loss again by itself, and SparseAdam takes only sparse gradients.
_RULES: dict[str, Any] = {"lion": Lion} | {
    name.lower(): rule
    for name, rule in vars(torch.optim).items()
    if isinstance(rule, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}
_FUSED = (torch.optim.Adam, torch.optim.AdamW)


class Optimizer:
    """Steps `parameters` alone: no gradient is computed for other leaves of a loss's graph.

    `adam` holds the algorithm's own choices for Adam and AdamW; `options` go to any rule, and beat them.
    """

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
        if rule.lower() not in _RULES:
            raise unknown("optimizer", rule, _RULES, f"The choices are {', '.join(sorted(_RULES))}.")
        rule_type = _RULES[rule.lower()]
        arguments = ({"fused": True, **adam} if rule_type in _FUSED else {}) | dict(options or {})
        try:
            self._rule = rule_type(self.parameters, lr=lr, **arguments)
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise RunError(f"Cannot make the optimizer {rule} with {dict(options or {})}: {error}") from None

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

    def _gradients(self) -> list[Any]:
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return [parameter.grad for parameter in self.parameters]

    def _apply(self, gradients: list[Tensor], norm: Tensor) -> None:
        if self._pending > 1:
            torch._foreach_div_(gradients, self._pending)
        group = self._rule.param_groups[0]
        if self.max_grad_norm is not None:
            excess = (norm / self.max_grad_norm).clamp_(min=1.0)
            if group.get("fused"):
                # A fused kernel divides the gradients by this attribute as it reads them.
                self._rule.grad_scale = excess.float()
            else:
                torch._foreach_div_(gradients, excess)
        group["lr"] = self.lr * self._lr_factor
        self._rule.step()
        self._pending = 0
        for parameter in self.parameters:
            parameter.grad = None

    def scale_lr(self, factor: float) -> None:
        self._lr_factor = factor

    def state_dict(self) -> dict[str, Any]:
        """The moments and any gradient that waits. Settings are not saved: they come from the config."""
        moments = {str(index): value for index, value in self._rule.state_dict()["state"].items()}
        gradients = self._gradients() if self._pending else None
        return {"moments": moments, "pending": self._pending, "gradients": gradients}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        moments = {int(index): value for index, value in state["moments"].items()}
        self._rule.load_state_dict(self._rule.state_dict() | {"state": moments})
        self._pending = state["pending"]
        for index, parameter in enumerate(self.parameters):
            parameter.grad = state["gradients"][index].to(parameter, copy=True) if self._pending else None
