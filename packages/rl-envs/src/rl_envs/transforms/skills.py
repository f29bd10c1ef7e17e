"""Whole policies as the actions of another."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_specs import Categorical

from ..columns import Columns, from_tensordict, put, take
from ..specs import EnvSpecs
from ..transform import Inner
from .entries import Live, at_least, example, with_unbounded_rewards, without_spec, wrapped


class Skills(Live):
    """An action chooses one of `policies`, which then acts for `steps` steps, or until the episode ends.

    Their rewards add up. The policies get the state as it is inside this transform, and can have no memory.
    """

    def __init__(
        self, policies: Sequence[Callable[[TensorDictBase], TensorDictBase]], steps: int = 1
    ) -> None:
        at_least(1, steps=steps, policies=len(policies))
        super().__init__()
        # In a tuple, so that their weights do not become part of the env's state.
        self._policies, self.steps = tuple(policies), steps

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        specs = without_spec(specs, "action_mask") if "action_mask" in specs.state else specs
        return replace(with_unbounded_rewards(specs), action=Categorical(len(self._policies)))

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        return self._shown(inner, inner.reset(rows), rows)

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        choice = inputs["action"]
        data = inner.step(self._inputs(inner, inner.recall("state", rows), choice), rows)
        for _ in range(1, self.steps):
            data = inner.step_again(data, self._inputs(inner, data, choice), rows, choice >= 0)
        return self._shown(inner, data, rows)

    def _shown(self, inner: Inner, data: Columns, rows: Tensor) -> Columns:
        inner.remember("state", rows, {key: data[key] for key in inner.specs.state})
        return {key: value for key, value in data.items() if key != "action_mask"}

    @torch.no_grad()
    def _inputs(self, inner: Inner, data: Columns, choice: Tensor) -> Columns:
        state = {key: data[key] for key in inner.specs.state}
        action: Any = example(inner.specs.action, len(choice))
        for number in choice.unique().tolist():
            own = (choice == number).nonzero()[:, 0]
            acted = self._policies[number](wrapped(take(state, own), len(own)))
            if "next" in acted:
                raise ValueError(f"Skill {number} has a memory, which would miss the other skills' steps.")
            action = put(action, own, from_tensordict(acted["action"]))
        return state | {"action": action}
