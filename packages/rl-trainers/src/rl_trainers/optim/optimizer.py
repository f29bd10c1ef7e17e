"""One gradient step: backward pass, accumulation, the mean over ranks, clipping and the update rule."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.varying import in_python, pin, unrecorded, value_of, varying
from . import distributed
from .update_rules import make_rule


class Optimizer:
    """Steps `parameters` alone: no gradient is computed for other leaves of a loss's graph.

    An algorithm usually gets one from `make_optimizer`.

    Args:
        lr: The learning rate.
        module_lrs: Other learning rates, for the parameters of some modules. None stands for `lr`.
        max_grad_norm: Gradients are scaled down to this norm, unless it is None.
        rule: The name of an optimizer in `torch.optim`, or "lion".
        options: Its keyword arguments.
        accumulate: How many calls of `step` make one move of the weights.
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
        module_lrs: Mapping[nn.Module, float | None] | None = None,
        **adam: Any,
    ) -> None:
        self.parameters = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        self._lr, self.max_grad_norm = lr, max_grad_norm
        self._lr_factor, self._accumulate, self._pending = 1.0, accumulate, 0
        self._module_lrs = {module: own for module, own in (module_lrs or {}).items() if own is not None}
        self._modules_of = {each: module for module in self._module_lrs for each in module.parameters()}
        self._rule = make_rule(rule, self.parameters, value_of(lr), options or {}, adam)

    @property
    def lr(self) -> float:
        """The learning rate, before any decay. It can be set at any time."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = value

    def add(self, loss: Tensor) -> None:
        """Adds to the gradient of the next `step`, for a batch that is worked through in parts."""
        if self._accumulate > 1:
            with unrecorded():
                self._gradients()
        if trained := self._trained():
            loss.backward(inputs=trained)

    def step(self, loss: Tensor | None = None) -> Tensor:
        """Ends one batch; each `accumulate` of them move the weights. Returns the norm before clipping.

        A parameter that has been frozen since the optimizer was made stays as it is.
        """
        if loss is not None:
            self.add(loss)
        if not (gradients := self._gradients()):
            return self.parameters[0].new_zeros(())
        if self._accumulate > 1:
            pin(self, "_pending")
        self._pending += 1
        if distributed.is_sharded(gradients[0]):  # FSDP has taken their mean over the ranks.
            norm = torch.nn.utils.get_total_norm(gradients).full_tensor()  # type: ignore[attr-defined]
        else:
            if distributed.world_size() > 1:
                in_python(distributed.all_reduce_mean, gradients)
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if self._pending > 1:
            norm = norm / self._pending
        if self._pending >= self._accumulate:
            self._apply(gradients, norm)
        return norm

    def _trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters if parameter.requires_grad]

    def _gradients(self, parameters: list[nn.Parameter] | None = None) -> list[Any]:
        parameters = parameters or self._trained()
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return [parameter.grad for parameter in parameters]

    def _apply(self, gradients: list[Tensor], norm: Tensor) -> None:
        if self._pending > 1:
            torch._foreach_div_(gradients, self._pending)
        clips = varying(lambda: self.max_grad_norm is not None)
        excess = (norm / varying(lambda: self.max_grad_norm)).clamp_(min=1.0) if clips else None
        by_module: dict[nn.Module | None, list[nn.Parameter]] = {}
        for parameter in self._trained():
            by_module.setdefault(self._modules_of.get(parameter), []).append(parameter)
        groups = [(own, varying(partial(self._present_lr, module))) for module, own in by_module.items()]
        self._rule.step(groups, excess)
        self._pending = 0
        if self._accumulate > 1:
            # They stay in place, where each recording of a part finds them.
            torch._foreach_zero_(gradients)
        else:
            for parameter in self.parameters:
                parameter.grad = None

    def _present_lr(self, module: nn.Module | None) -> float:
        return (self._lr if module is None else self._module_lrs[module]) * self._lr_factor

    def _scale_lr(self, factor: float) -> None:
        self._lr_factor = factor

    def state_dict(self) -> dict[str, Any]:
        """The moments and any gradient that waits. Settings are not saved: they come from the config."""
        gradients = self._gradients(self.parameters) if self._pending else None
        return {"moments": self._rule.state_dict(), "pending": self._pending, "gradients": gradients}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads what `state_dict` gave."""
        self._rule.load_state_dict(state["moments"])
        self._pending = state["pending"]
        for index, parameter in enumerate(self.parameters):
            if self._pending:
                self._gradients([parameter])[0].copy_(state["gradients"][index])
            elif parameter.grad is not None:
                parameter.grad.zero_()
