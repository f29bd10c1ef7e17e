"""The earlier model that a KL penalty or a preference loss compares with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .origin import Origin
from .sharding import placed_like


class Reference:
    """At first the model as it was loaded: the adapter switched off, or else a second copy.

    Once renewed, and where neither is possible, it is the model itself with earlier `weights` swapped in.
    """

    def __init__(self, model: Any, origin: Origin, *, needed: bool) -> None:
        self._model, self._origin = model, origin
        self._trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self._copy: Any = None
        self.weights: dict[str, Tensor] = {}
        if needed and origin.is_object and (origin.brings_adapter or not origin.adapted):
            self.renew()

    def renew(self) -> None:
        self.restore({name: each.detach() for name, each in self._trained.items()})

    def restore(self, weights: dict[str, Tensor] | None) -> None:
        self.weights = {
            name: placed_like(each, self._trained[name]).to(self._trained[name].device, copy=True)
            for name, each in (weights or {}).items()
        }
        self._copy = None if self.weights else self._copy

    @contextmanager
    def active(self) -> Iterator[Any]:
        """The model to run."""
        if self.weights:
            self._swap()
            try:
                yield self._model
            finally:
                self._swap()
        elif self._origin.adapted:
            with self._model.disable_adapter():
                yield self._model
        else:
            if self._copy is None:
                # Loading must not move the generator, or a resumed run would differ from an unbroken one.
                with torch.random.fork_rng(devices=[]):
                    self._copy = self._origin.frozen()
            yield self._copy

    @torch.no_grad()
    def _swap(self) -> None:
        """By copying, since FSDP keeps its own views of the parameters."""
        for name, parameter in self._trained.items():
            present = parameter.detach().clone()
            parameter.copy_(self.weights[name])
            self.weights[name] = present
