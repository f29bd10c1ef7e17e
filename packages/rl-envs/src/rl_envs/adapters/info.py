"""Chosen fields of a simulator's info dicts, shown under the state's `info`."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from rl_specs import Composite, Spec, Unbounded

from ..columns import Columns
from ..errors import unknown

InfoKeys = Sequence[str] | Mapping[str, Spec]


class InfoReader:
    """Picks fields from info dicts. A field that is absent, as many are after a reset, reads as zeros.

    `keys` gives the fields' specs, or only their names; then `sample()` is called for one env's info.
    """

    def __init__(self, keys: InfoKeys, sample: Callable[[], Mapping]) -> None:
        if not isinstance(keys, Mapping):
            info = sample() if keys else {}
            keys = {key: _spec_like(key, info) for key in ([keys] if isinstance(keys, str) else keys)}
        self._zeros = {key: spec.zero().numpy() for key, spec in keys.items()}
        self.specs = {"info": Composite(keys)} if keys else {}

    def __call__(self, info: Mapping) -> Columns:
        return {"info": {k: info.get(k, zero) for k, zero in self._zeros.items()}} if self._zeros else {}


def _spec_like(key: str, info: Mapping) -> Spec:
    if key not in info:
        error = unknown("info field", key, info)
        raise ValueError(f"{error} For a field that appears later, pass info_keys={{{key!r}: spec}}.")
    value = np.asarray(info[key])
    if value.dtype.kind not in "biuf":
        raise ValueError(f"The info field {key!r} is a {type(info[key]).__name__}, not a number or an array.")
    # A first value of 0 or False does not show that a number stays whole, so only arrays stay integers.
    whole = value.dtype.kind in "iu" and value.ndim > 0
    return Unbounded(value.shape, torch.int64 if whole else torch.float32)
