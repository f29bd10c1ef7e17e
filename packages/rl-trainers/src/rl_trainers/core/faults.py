"""Finds NaN and infinity in what an algorithm has learned."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rl_objectives.nn import RunningMoments

from ..optim.distributed import local

_CHECKED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def meant_to_be_infinite(algorithm: nn.Module) -> frozenset[str]:
    """The tensors of a new algorithm that are not finite, such as an attention mask or an open bound."""
    trained = (each for each in algorithm.named_parameters(remove_duplicate=False) if each[1].requires_grad)
    named = [*trained, *algorithm.named_buffers(remove_duplicate=False)]
    return frozenset(name for name, tensor in named if _bad_value(tensor) is not None)


def fault_in(snapshot: Mapping[str, Any], algorithm: nn.Module, exempt: Collection[str]) -> str | None:
    """What is wrong with a snapshot of `algorithm`, and the likely cause. None if all is finite."""
    weights = {name: each for name, each in snapshot.get("weights", {}).items() if name not in exempt}
    if fault := fault_in_normalizers(weights, algorithm):
        return fault
    advice = "check lr and optimizer_options"
    for name, value in _bad_values(weights):
        return f"a gradient step left {value} in the weights ({name}); {advice}"
    for name, value in _bad_values(snapshot.get("optimizers", {})):
        return f"a gradient step left {value} in the optimizer's state ({name}); {advice}"
    return None


def fault_in_normalizers(weights: Mapping[str, Any], algorithm: nn.Module) -> str | None:
    """They are moved by data alone, so no gradient step is to blame."""
    places = tuple(f"{name}." for name, each in algorithm.named_modules() if isinstance(each, RunningMoments))
    for name, value in _bad_values({key: each for key, each in weights.items() if key.startswith(places)}):
        return f"a normaliser holds {value} ({name}); the data that it saw is too large, or not finite"
    return None


def _bad_values(tree: Any, path: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(tree, Mapping | list | tuple):
        for key, each in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _bad_values(each, f"{path}.{key}".lstrip("."))
    elif isinstance(tree, Tensor) and (value := _bad_value(tree)) is not None:
        yield path, value


@torch.no_grad()
def _bad_value(tensor: Tensor) -> float | None:
    tensor = local(tensor)
    if tensor.dtype not in _CHECKED or nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_sparse:
        return None
    # A sum is quicker, and only an overflow makes it err.
    if tensor.sum().isfinite() or tensor.isfinite().all():
        return None
    return tensor[~tensor.isfinite()][0].item()
