"""Copies the weights of one network into another of a different size.

Every unit that both have keeps its weights. A new unit keeps its fresh incoming weights, and the old units
get zeros from it, so widening changes nothing unless a layer normalises over its width.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rl_objectives.nn import EnsembleLinear, Residual, Transformer

from .encoder import Encoder
from .widths import Joined, common_units, matched

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYERS = (nn.Linear, EnsembleLinear, *_CONVOLUTIONS)
Units = list[tuple[Tensor, Tensor]]
"""For each axis of a tensor, where the units that both networks have lie in the old one and in the new."""
Origins = dict[Tensor, tuple[Tensor, Units]]
"""For each tensor that was written, the one that it was copied from."""
Alike = Callable[[nn.Module, nn.Module], bool]


@torch.no_grad()
def copy_weights(old: nn.Module, new: nn.Module, origins: Origins, alike: Alike = lambda *_: True) -> None:
    """Also running statistics. Leaves out tensors that are in `origins`, and modules that are not `alike`."""
    for before, after in _counterparts(old, new, alike):
        if before is None:
            if not any(weight in origins for weight in after.parameters()):
                _start_as_identity(after)
            continue
        sources = saved_tensors(before)
        for name, target in saved_tensors(after).items():
            source = sources.get(name)
            if source is None or source.ndim != target.ndim or target in origins:
                continue
            axes = zip(_axes(before, name, source), _axes(after, name, target), strict=True)
            units = [shared_units(*sizes, target.device) for sizes in axes]
            _clear_new_inputs(after, name, target, units)
            copy_units(source, target, units)
            origins[target] = source, units


def _counterparts(old: nn.Module, new: nn.Module, alike: Alike) -> Iterator[tuple[Any, nn.Module]]:
    """Each module of `new` with the one that it descends from, or with None if it was added."""
    if not alike(old, new):
        return
    yield old, new
    pairs: Sequence[tuple[nn.Module | None, nn.Module]]
    if isinstance(old, nn.Sequential | nn.ModuleList) and isinstance(new, nn.Sequential | nn.ModuleList):
        pairs = _aligned(list(old), list(new))
    else:
        named = dict(old.named_children())
        pairs = [(named.get(name), child) for name, child in new.named_children()]
    if isinstance(old, Encoder) and isinstance(new, Encoder):  # Entries are known by name, not by position.
        pairs = [pair for pair in pairs if pair[1] is not new.parts]
        pairs += [(old.parts[i], new.parts[j]) for i, j in matched(entries(old), entries(new))]
    for before, after in pairs:
        yield from [(None, after)] if before is None else _counterparts(before, after, alike)


def entries(encoder: Encoder) -> Joined:
    """The width of the encoder's parts, each known by the entry of the observation that it reads."""
    return Joined(*(part.out_features for part in encoder.parts), names=encoder._paths)


def _aligned(old: list[nn.Module], new: list[nn.Module]) -> list[tuple[nn.Module | None, nn.Module]]:
    """Layers come and go at the end of each run of their kind, but an output layer stays the output."""
    ends_in_weights = bool(old and new and old[-1].state_dict() and new[-1].state_dict())
    old, new = ([layer for layer in layers if layer.state_dict()] for layers in (old, new))
    found = {new[-1]: old[-1]} if ends_in_weights else {}
    grown = len(new) >= len(old)
    shorter, longer = (layers[: len(layers) - len(found)] for layers in ((old, new) if grown else (new, old)))
    remaining = iter(longer)
    for layer in shorter:
        if (match := next((each for each in remaining if type(each) is type(layer)), None)) is not None:
            found |= {match: layer} if grown else {layer: match}
    return [(found.get(layer), layer) for layer in new]


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {name: tensor for name, tensor in tensors if name not in module._non_persistent_buffers_set}


def matrix_axes(module: nn.Module, name: str) -> tuple[int, int] | None:
    """The axes of the outputs and of the inputs, if this is a layer's weight matrix."""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return (0, 1) if name.startswith("weight") else None
    if name != "weight":
        return None
    if isinstance(module, EnsembleLinear):
        return 2, 1
    return (1, 0) if isinstance(module, _TRANSPOSED) else (0, 1) if isinstance(module, _LAYERS) else None


def _axes(module: Any, name: str, tensor: Tensor) -> list[int]:
    """The tensor's shape, with each size that was joined from parts as the module was given it."""
    known: dict[int, Any] = {}
    inputs, outputs = getattr(module, "in_features", None), getattr(module, "out_features", None)
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        known = {0: len(tensor) // module.hidden_size * Joined(module.hidden_size)}
        if name.startswith("weight"):
            first = name.startswith("weight_ih_l0") or name == "weight_ih"
            known[1] = module.input_size if first else module.hidden_size
    elif isinstance(module, nn.Linear):
        known = {0: inputs} if name == "in_noise" else {0: outputs, 1: inputs}
    elif isinstance(module, nn.LayerNorm):
        known = dict(enumerate(module.normalized_shape))
    elif isinstance(module, EnsembleLinear):
        known = {1: inputs} if name == "weight" else {}
    elif inputs is not None:
        known = {tensor.ndim - 1: inputs}
    return [known[axis] if known.get(axis) == size else size for axis, size in enumerate(tensor.shape)]


def shared_units(old: int, new: int, device: torch.device) -> tuple[Tensor, Tensor]:
    pairs = torch.tensor(common_units(old, new), dtype=torch.int64, device=device).view(-1, 2)
    return pairs[:, 0], pairs[:, 1]


def _clear_new_inputs(module: nn.Module, name: str, weight: Tensor, units: Units) -> None:
    """Zeros all weights of the old outputs. Those from old inputs are about to be copied."""
    if (axes := matrix_axes(module, name)) and len(units[axes[1]][1]):
        members = len(units[0][1]) if isinstance(module, EnsembleLinear) else None
        weight[:members].index_fill_(axes[0], units[axes[0]][1], 0.0)


def copy_units(source: Tensor, target: Tensor, units: Units) -> None:
    if not units:
        target.copy_(source)
        return
    old = torch.meshgrid([before for before, _ in units], indexing="ij")
    new = torch.meshgrid([after for _, after in units], indexing="ij")
    target[new] = source.to(target)[old]


def _start_as_identity(module: nn.Module) -> None:
    """An added block adds nothing at first, and an added square layer passes its input on."""
    last_layers: list[Any] = []
    if isinstance(module, Residual):
        last_layers = [_last_layer(module)]
    elif type(module).__module__ == Transformer.__module__ and hasattr(module, "mix"):
        last_layers = [module.mix, _last_layer(module.get_submodule("feed_forward"))]
    for layer in last_layers:
        layer.weight.zero_()
        layer.bias.zero_()
    if not isinstance(module, _LAYERS):
        return
    matrix: Any = module.weight
    if isinstance(module, _CONVOLUTIONS) and not isinstance(module.padding, str):
        matrix = matrix[(..., *map(min, module.padding, [size - 1 for size in module.kernel_size]))]
    if matrix.ndim == 2 + isinstance(module, EnsembleLinear) and matrix.shape[-1] == matrix.shape[-2]:
        module.weight.zero_()
        matrix.diagonal(dim1=-2, dim2=-1).fill_(1.0)
        if module.bias is not None:
            module.bias.zero_()


def _last_layer(block: nn.Module) -> nn.Module:
    return [module for module in block.modules() if isinstance(module, _LAYERS)][-1]
