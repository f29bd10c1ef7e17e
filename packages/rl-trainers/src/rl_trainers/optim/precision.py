"""Mixed precision inside the networks alone, so that acting and learning agree and losses stay in float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rl_objectives.nn import MLP, ConvNet, ImpalaResNet, SimBa


def use_bfloat16(module: nn.Module) -> None:
    """Makes every network in `module` compute in bfloat16 from float32 weights, and return float32."""
    if isinstance(module, MLP | SimBa | ConvNet | ImpalaResNet):
        # Set on the instance, so that the names in a state dict do not depend on the precision.
        module.forward = partial(_forward, module)  # type: ignore[method-assign]
    else:
        for child in module.children():
            use_bfloat16(child)


def _forward(network: nn.Module, x: Tensor, *more: Any) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16):
        return type(network).forward(network, x, *more).float()
