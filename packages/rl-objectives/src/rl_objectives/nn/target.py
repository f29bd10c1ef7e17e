"""Target networks."""

import copy
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn


class Target(nn.Module):
    """A copy of `online` that lags behind it. It takes no gradient and is always in eval mode.

    Only the copy is a submodule: saving or moving a `Target` leaves the online network to its owner.
    """

    def __init__(self, online: nn.Module) -> None:
        super().__init__()
        self.module = copy.deepcopy(online).requires_grad_(False).eval()
        self._weights = self._pair(online, online.named_parameters())
        self._statistics = self._pair(online, online.named_buffers())

    def _pair(
        self, online: nn.Module, tensors: Iterable[tuple[str, Tensor]]
    ) -> list[tuple[nn.Module, nn.Module, str]]:
        """Each tensor's owner in the copy and online, and its name: loads and moves replace the tensors."""
        places = [name.rpartition(".") for name, _ in tensors]
        return [
            (self.module.get_submodule(path), online.get_submodule(path), name) for path, _, name in places
        ]

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.module(*inputs, **options)

    def train(self, mode: bool = True) -> Self:
        """Leaves the copy in eval mode, whatever `mode` is."""
        return super().train(False)

    @torch.no_grad()
    def update(self, tau: float = 1.0) -> None:
        """Moves the parameters a share `tau` of the way to the online ones, and copies the buffers."""
        if not 0 <= tau <= 1:
            raise ValueError(f"tau is {tau}, but must be between 0 and 1.")
        for pairs, share in ((self._weights, tau), (self._statistics, 1.0)):
            if not pairs:
                continue
            ours = [getattr(target, name) for target, _, name in pairs]
            theirs = [getattr(online, name) for _, online, name in pairs]
            if share == 1:
                torch._foreach_copy_(ours, theirs)
            else:
                torch._foreach_lerp_(ours, theirs, share)
