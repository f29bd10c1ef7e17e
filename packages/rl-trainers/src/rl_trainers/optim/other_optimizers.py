"""Optimizers that torch lacks, and two of its own fitted to a plain `step` on dense gradients."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


def _require_betas(betas: tuple[float, float]) -> None:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas is {betas}, but should be two numbers from 0 to below 1")


class Lion(torch.optim.Optimizer):
    """Chen et al., 2023. It steps by a sign, so it needs a learning rate well below Adam's."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
    ) -> None:
        _require_betas(betas)
        super().__init__(parameters, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            lr, (fast, slow) = group["lr"], group["betas"]
            for parameter in (each for each in group["params"] if each.grad is not None):
                if not self.state[parameter]:
                    self.state[parameter]["exp_avg"] = torch.zeros_like(parameter)
                momentum = self.state[parameter]["exp_avg"]
                direction = momentum.lerp(parameter.grad, 1 - fast).sign_()
                parameter.mul_(1 - lr * group["weight_decay"]).sub_(direction, alpha=lr)
                momentum.lerp_(parameter.grad, 1 - slow)


class Lamb(torch.optim.Optimizer):
    """You et al., 2020: Adam's direction, and for each tensor a step of `lr` times its own length."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        _require_betas(betas)
        super().__init__(parameters, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            first, second = group["betas"]
            for weight in (each for each in group["params"] if each.grad is not None):
                if not (state := self.state[weight]):
                    state |= {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")} | {
                        "step": 0
                    }
                state["step"] += 1
                mean = state["exp_avg"].lerp_(weight.grad, 1 - first) / (1 - first ** state["step"])
                square = state["exp_avg_sq"].lerp_(weight.grad**2, 1 - second) / (1 - second ** state["step"])
                direction = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight
                own, moved = weight.norm(), direction.norm()
                weight.sub_(direction * torch.where(own * moved > 0, own / moved, 1.0), alpha=group["lr"])


class LBFGS(torch.optim.LBFGS):
    """One iteration for each batch, without a line search: the loss cannot be evaluated again."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, history_size: int = 10) -> None:
        super().__init__(parameters, lr, max_iter=1, history_size=history_size)

    def step(self, closure: Any = None) -> Any:
        return super().step(lambda: torch.zeros(()))


class SparseAdam(torch.optim.SparseAdam):
    """Adam for only those rows of each weight whose gradient is not 0."""

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                weight.grad = weight.grad.to_sparse(min(weight.ndim, 1))
        return super().step()
