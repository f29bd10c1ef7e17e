"""The user's own network as an encoder."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_specs import Spec

from ..config import plugins
from ..errors import RunError


class OwnNetwork(nn.Module):
    """`factory(spec, **options)` takes one batch dimension; this takes any number of them."""

    def __init__(self, name: str, spec: Spec, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._made_by = name.rpartition(":")[2]
        factory, spec = plugins.load(name), spec.to(torch.device("cpu"))
        example = spec.zero((2,))
        try:
            self.network = factory(spec, **options)
            if not isinstance(self.network, nn.Module):
                raise TypeError(f"it returned a {type(self.network).__name__}, not an nn.Module")
            with torch.no_grad():
                features = self.network.eval()(example)
        except Exception as error:
            # The user's code may fail with any kind of exception.
            raise RunError(f"The encoder {name} failed: {type(error).__name__}: {error}") from error
        self.network.train()
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            found = list(features.shape) if isinstance(features, Tensor) else f"a {type(features).__name__}"
            raise RunError(f"The encoder {name} should give [2, features] for 2 observations, not {found}.")
        self._shape, self.out_features = tuple(spec.shape), features.shape[1]

    def forward(self, observation: Tensor | TensorDict) -> Tensor:
        batch = observation.shape[: observation.ndim - len(self._shape)]
        if len(batch) == 1:  # Export cannot trace the reshaping of a TensorDict.
            return self.network(observation)
        return self.network(observation.reshape(-1, *self._shape)).reshape(*batch, self.out_features)
