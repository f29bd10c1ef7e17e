"""A model that the workers of a Ray cluster share, instead of each holding a copy."""

import copy
from typing import Any, Self

import torch
from torch import nn

from .backends.ray import connect_ray
from .wire import Packed, decode, encode


class RayService:
    """Hosts a copy of `module` in evaluation mode in one Ray actor, under `name`.

    Calling the service runs the module there without gradients, and gives its result on the CPU.
    The service can be pickled, so `make_env` may close over it. `RayService(name)` finds an existing
    one. `options` are Ray's actor options; with `num_gpus`, the module runs on the GPU. It prefers
    the caller's node, so that the loss of a worker's node does not take it along.
    """

    def __init__(self, name: str, module: nn.Module | None = None, **options: Any) -> None:
        if module is not None and not isinstance(module, nn.Module):
            raise TypeError(f"A service hosts an nn.Module, but got {module!r}.")
        ray = connect_ray()
        self.name, self.module = name, module
        if module is None:
            try:
                self._actor = ray.get_actor(name)
            except ValueError as error:
                raise ValueError(f"No service is named {name!r}. Pass a module to create it.") from error
        else:
            device = "cuda" if options.get("num_gpus") else "cpu"
            here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=True
            )
            host = ray.remote(_Host).options(name=name, **{"scheduling_strategy": here, **options})
            self._actor = host.remote(Packed(copy.deepcopy(module).cpu()), device)

    def __call__(self, *inputs: Any) -> Any:
        return decode(connect_ray().get(self._actor.call.remote(encode(inputs))))

    def update_weights(self) -> None:
        """Sends the module's parameters and buffers. Every call after this one is answered with them."""
        if self.module is None:
            raise RuntimeError(f"Only the creator of the service {self.name!r} has weights to send.")
        connect_ray().get(self._actor.load.remote(encode(self.module.state_dict())))

    def close(self) -> None:
        """Ends the actor and frees its name, if this is the handle that created it."""
        if self.module is not None:
            connect_ray().kill(self._actor)
            self.module = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple:
        return RayService, (self.name,)


class _Host:
    def __init__(self, module: Packed, device: str) -> None:
        self.module, self.device = module.unpack().to(device).eval(), device

    def call(self, data: bytes) -> bytes:
        inputs = [each.to(self.device) if hasattr(each, "to") else each for each in decode(data)]
        with torch.no_grad():
            return encode(self.module(*inputs))

    def load(self, data: bytes) -> None:
        self.module.load_state_dict(decode(data))
