"""Modules that read and write the keys of a TensorDict, such as TorchRL's, as the plain ones of a loss."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn


class _Plain(nn.Module):
    """Gives the module's distribution if it has one, and else its last output."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, observation: Any, action: Any = None) -> Any:
        keys = [key for key in self.module.in_keys if key != "action"]
        if isinstance(observation, Tensor):
            if len(keys) != 1:
                raise ValueError(f"The module reads {keys}, but the observation is one tensor.")
            inputs = TensorDict({keys[0]: observation})
        else:
            inputs = (
                observation.copy() if isinstance(observation, TensorDictBase) else TensorDict(observation)
            )
            inputs.set("observation", inputs.get("observation", observation))
        if action is not None:
            inputs.set("action", action)
        if hasattr(self.module, "get_dist"):
            return self.module.get_dist(inputs)
        return self.module(inputs).get(self.module.out_keys[-1])


def plain(module: Any) -> Any:
    """Anything else stays as it is."""
    return _Plain(module) if isinstance(module, TensorDictModuleBase) else module
