"""Moves what one algorithm has learned into another that was built from a changed config."""

import copy
from typing import Any

import torch
from torch import Tensor

from ..core.algorithm import Algorithm
from ..networks.transplant import Origins, Units, copy_units, copy_weights, matrix_axes, shared_units
from ..optim.optimizer import Optimizer

_AVERAGED_OVER = {"row_var": -1, "col_var": -2}
"""Adafactor's moments, which have one number for each row or column."""


@torch.no_grad()
def transplant(old: Algorithm, new: Algorithm) -> None:
    """Gives `new` the weights, running statistics and optimizer state of `old`, as far as they fit."""
    origins: Origins = {}
    copy_weights(old, new, origins)
    for name, optimizer in new.optimizers.items():
        _move_moments(old.optimizers[name], optimizer, origins)
    new.updates = old.updates


@torch.no_grad()
def add_noise(algorithm: Algorithm, share: float) -> None:
    """To the weight matrices that are trained. Biases, gains and target networks stay as they are."""
    trained = {weight for optimizer in algorithm.optimizers.values() for weight in optimizer.parameters}
    for module in algorithm.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight in trained and matrix_axes(module, name):
                weight.add_(torch.randn_like(weight), alpha=share * float(weight.square().mean().sqrt()))


def _move_moments(old: Optimizer, new: Optimizer, origins: Origins) -> None:
    saved = old.state_dict()["moments"]
    states: dict[Tensor, Any] = {
        weight: saved[str(index)] for index, weight in enumerate(old.parameters) if str(index) in saved
    }
    moments = {}
    for index, weight in enumerate(new.parameters if states else ()):
        source, units = origins.get(weight, (weight, None))
        if source not in states:
            # An added layer's moments are sized like those of the last old tensor of its rank.
            source, units = min(reversed(states), key=lambda each: abs(each.ndim - weight.ndim)), None
        state = states[source]
        moments[str(index)] = {name: _resized(name, state[name], weight, units) for name in state}
    # Gradients that were still being accumulated are dropped.
    new.load_state_dict({"moments": moments, "pending": 0})


def _resized(name: str, moment: Any, weight: Tensor, units: Units | None) -> Any:
    """New entries of a squared gradient get the mean of the old: from 0, Adam's first steps are too long."""
    if not isinstance(moment, Tensor) or moment.ndim == 0:
        return copy.deepcopy(moment)
    shape, units = list(weight.shape), units and list(units)
    if (axis := _AVERAGED_OVER.get(name)) is not None:
        shape[axis] = 1
        if units:
            units[axis] = shared_units(1, 1, moment.device)
    resized = moment.new_full(shape, float(moment.mean()) if moment.min() >= 0 else 0.0)
    if units:
        copy_units(moment, resized, units)
    return resized
