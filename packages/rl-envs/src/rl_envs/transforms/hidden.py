"""Showing a policy all that an env's `transition` needs."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from rl_specs import Composite, infer

from ..columns import Columns, take
from ..specs import EnvSpecs
from ..tensor_env import TensorEnv
from ..transform import Inner
from .entries import Live


class ShowHidden(Live):
    """Adds the entries of `full_state` that the state lacks, for a policy that plans with `transition`.

    `env` is the env that this transform is for, or one made with the same options.
    """

    def __init__(self, env: TensorEnv) -> None:
        if not isinstance(env, TensorEnv):
            raise ValueError(f"Only a TensorEnv has a full state to show, not a {type(env).__name__}.")
        super().__init__()
        # On a copy, so that the example takes none of the env's random numbers.
        twin = copy.copy(env)
        twin.generator = torch.Generator(env.device)
        self._full = infer(twin.initial(1), batch_ndim=1)

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        return replace(specs, state=Composite({**self._full, **specs.state}))

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        return self._shown(inner, inner.reset(rows), rows)

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        return self._shown(inner, inner.step(inputs, rows), rows)

    def _shown(self, inner: Inner, data: Columns, rows: Tensor) -> Columns:
        assert isinstance(inner.env, TensorEnv)
        hidden = {key: value for key, value in inner.env.full_state.items() if key not in data}
        return {**data, **take(hidden, rows)}
