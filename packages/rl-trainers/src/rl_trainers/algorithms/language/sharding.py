"""A model whose weights, gradients and optimizer state are spread over the ranks, by FSDP2.

Every pass through such a model gathers its layers one by one from all ranks. So all must make the same
number of passes, though their batches and replies differ in size.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from rl_llm import hidden_states

from ...errors import RunError
from ...optim import distributed


def base_of(model: Any) -> Any:
    """The transformers model inside a peft model."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def layers_of(model: Any) -> list[Any]:
    """Those that text passes through."""
    return [
        each
        for each in base_of(model).get_decoder().modules()
        if isinstance(each, GradientCheckpointingLayer)
    ]


def is_sharded(model: Any) -> bool:
    return isinstance(base_of(model), FSDPModule)


def own_rows_of(weight: Tensor) -> Tensor:
    """With zeros, which take no memory, in the rows that `shard` will leave to other ranks."""
    if not weight.ndim:
        return weight
    kept, rows = distributed.untouched_zeros(weight.shape, weight.dtype), distributed.own_rows(len(weight))
    kept[rows] = weight[rows]
    return kept


def shard(model: Any, device: str) -> None:
    """Keeps this rank's rows of each weight, on `device`."""
    root, mesh = base_of(model), init_device_mesh(torch.device(device).type, (distributed.world_size(),))
    if not (layers := layers_of(model)):
        raise RunError(f"Cannot shard a {type(root).__name__}: transformers does not mark its layers.")
    for module in (*layers, root):
        fully_shard(module, mesh=mesh)
    root._run = lambda function: function()
    register_fsdp_forward_method(root, "_run")
    # FSDP takes the first module that runs for its root.
    with torch.no_grad():
        root._run(lambda: None)
    root.reshard()


def as_one_pass(model: Any, loss: Callable[[], Tensor]) -> Tensor:
    """Losses use the model's body and its output layer apart, where FSDP expects one forward pass."""
    return base_of(model)._run(loss) if is_sharded(model) else loss()


@contextmanager
def in_step(model: Any) -> Iterator[None]:
    """For passes without gradients. A rank that has done its own makes idle ones until all have."""
    if not is_sharded(model):
        yield
        return
    require_ranks()
    root = base_of(model)
    root.unshard()
    with layers_of(model)[0].register_forward_pre_hook(_announce_pass, prepend=True):
        yield
    token = torch.zeros((1, 1), dtype=torch.long, device=root.device)
    while any(distributed.all_gather(False)):
        with torch.no_grad():
            hidden_states(model, token, token == 0)
    root.reshard()


def _announce_pass(*_: Any) -> None:
    distributed.all_gather(True)


def require_ranks() -> None:
    if not dist.is_initialized():
        raise RunError("The ranks that held this model's weights have ended. Use Trainer.load(RUN).")


def whole(tensor: Any) -> Tensor:
    """All ranks must ask together."""
    return tensor.full_tensor() if distributed.is_sharded(tensor) else tensor


def placed_like(saved: Any, parameter: Any) -> Any:
    """A weight or a moment from a checkpoint, sharded as `parameter` is."""
    if distributed.is_sharded(parameter) and type(saved) is Tensor and saved.shape == parameter.shape:
        return distribute_tensor(saved, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return saved
