"""Loss scaling, without which small gradients vanish in float16 (Micikevicius et al., 2018)."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import nn

from ...errors import NotFinite
from ...optim import distributed

Result = TypeVar("Result")
_STEPS_TO_GROW = 200


class LossScale:
    """Halves when a gradient overflows, and doubles after 200 steps in which none did."""

    def __init__(self) -> None:
        self.scale, self.clean_steps = 2.0**12, 0

    def __call__(self, backward: Callable[[float], Result], parameters: Sequence[nn.Parameter]) -> Result:
        """Leaves the true gradients. A batch that overflows is done again, so no step is skipped."""
        while True:
            result = backward(self.scale)
            gradients = [distributed.local(each.grad) for each in parameters if each.grad is not None]
            finite = not gradients or torch.stack([each.isfinite().all() for each in gradients]).all()
            if all(distributed.all_gather(bool(finite))):
                break
            if self.scale < 2**-4:
                raise NotFinite("the gradient overflows in float16; set precision to bfloat16 or float32")
            self.scale, self.clean_steps = self.scale / 2, 0
            for parameter in parameters:
                parameter.grad = None
        for gradient in gradients:
            gradient.div_(self.scale)
        self.clean_steps += 1
        if self.clean_steps == _STEPS_TO_GROW:
            self.scale, self.clean_steps = min(self.scale * 2, 2.0**24), 0
        return result
