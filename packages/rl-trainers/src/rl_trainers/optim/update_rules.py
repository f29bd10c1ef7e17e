"""How gradients move weights: any optimizer of torch's by name, Lion, LAMB, and a lean Adam."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.recorder import step_with
from ..capture.varying import in_python, unrecorded, value_of
from ..errors import RunError, unknown
from .distributed import local
from .other_optimizers import LBFGS, Lamb, Lion, SparseAdam

Moments = dict[str, dict[str, Any]]
"""For each parameter's position, its state under torch's names."""
Groups = list[tuple[list[Any], Any]]
"""Parameters that have a gradient, and their learning rate."""


_BY_NAME: dict[str, Any] = {
    name.lower(): rule
    for name, rule in vars(torch.optim).items()
    if isinstance(rule, type) and name != "Optimizer"
} | {"lion": Lion, "lamb": Lamb, "lbfgs": LBFGS, "sparseadam": SparseAdam}


class TorchRule:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer

    def step(self, groups: Groups, divisor: Tensor | None) -> None:
        for trained, lr in groups:
            gradients = [parameter.grad for parameter in trained]
            if divisor is not None:
                torch._foreach_div_(list(map(local, gradients)), divisor)
            # Torch's optimizers count their steps in Python.
            in_python(partial(self._step, trained, lr), gradients)

    def _step(self, trained: list[Any], lr: Any, gradients: list[Tensor]) -> None:
        self._optimizer.param_groups[0]["lr"] = value_of(lr)
        step_with(self._optimizer, trained, gradients)

    def state_dict(self) -> Moments:
        return {str(index): value for index, value in self._optimizer.state_dict()["state"].items()}

    def load_state_dict(self, moments: Moments) -> None:
        state = {int(index): value for index, value in moments.items()}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})


class LeanAdam:
    """Torch's fused kernel without the optimizer class, which costs more than it on small networks."""

    def __init__(
        self, parameters: list[nn.Parameter], betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        self._parameters: list[Any] = parameters
        self._places = {parameter: place for place, parameter in enumerate(parameters)}
        self._settings: dict[str, Any] = {"beta1": betas[0], "beta2": betas[1], "eps": eps}
        self._settings |= {"weight_decay": 0.0, "amsgrad": False, "maximize": False}
        self._count = torch.zeros((), device=parameters[0].device)
        self._means: list[Tensor] = []
        self._squares: list[Tensor] = []

    @torch.no_grad()
    def step(self, groups: Groups, divisor: Tensor | None) -> None:
        self._allocate()
        self._count.add_(1)
        for trained, lr in groups:
            places = [self._places[parameter] for parameter in trained]
            moments = ([kind[place] for place in places] for kind in (self._means, self._squares))
            lists: Any = trained, [each.grad for each in trained], *moments, [], [self._count] * len(trained)
            torch._fused_adam_(*lists, lr=lr, grad_scale=divisor, **self._settings)

    def _allocate(self) -> None:
        """Not before they are needed: a run that is only evaluated then takes a third of the memory."""
        if not self._means:
            with unrecorded():
                self._means, self._squares = (
                    [torch.zeros_like(p) for p in self._parameters] for _ in range(2)
                )

    def state_dict(self) -> Moments:
        return {
            str(index): {"step": self._count, "exp_avg": mean, "exp_avg_sq": square}
            for index, (mean, square) in enumerate(zip(self._means, self._squares, strict=True))
        }

    def load_state_dict(self, moments: Moments) -> None:
        """In place, where a recording finds them."""
        if moments:
            self._allocate()
        for name, kind in (("exp_avg", self._means), ("exp_avg_sq", self._squares)):
            for index, moment in enumerate(kind):
                moment.copy_(moments[str(index)][name] if moments else moment.new_zeros(()))
        self._count.fill_(float(moments["0"]["step"]) if moments else 0.0)


def make_rule(
    name: str, parameters: list[nn.Parameter], lr: float, options: Mapping[str, Any], adam: Mapping[str, Any]
) -> TorchRule | LeanAdam:
    """`adam` holds an algorithm's own choices for Adam and AdamW. `options` go to any rule, and beat them."""
    if name.lower() not in _BY_NAME:
        raise unknown("optimizer", name, _BY_NAME, f"The choices are {', '.join(sorted(_BY_NAME))}.")
    rule = _BY_NAME[name.lower()]
    plain = all(type(p) is nn.Parameter and p.dtype == torch.float32 for p in parameters)
    if rule is torch.optim.Adam and not options and plain and len({p.device for p in parameters}) == 1:
        return LeanAdam(parameters, **adam)
    defaults = {"fused": True, **adam} if rule in (torch.optim.Adam, torch.optim.AdamW) else {}
    try:
        return TorchRule(rule(parameters, lr=lr, **(defaults | dict(options))))
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise RunError(f"Cannot make the optimizer {name} with {dict(options)}: {error}") from None
