"""The base class of transforms, and the chain that applies them between a simulator and its caller."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from .columns import Columns, from_tensordict, map_leaves, put, take, to_tensordict
from .specs import EnvSpecs

REWARDS = ("reward", "agent_reward")


class Transform(nn.Module):
    """Changes what an env shows or takes. The first transform of a chain is the nearest to the simulator.

    A stateless transform overrides `observe` or `invert`. One that keeps something per env, or that steps
    the simulator other than once, overrides `reset` and `step`. All work on nested dicts of tensors, which
    they must not change in place.

    Parameters and buffers are for what all envs share, such as statistics. What belongs to one env goes
    into `inner.remember`, so one instance can serve several envs.
    """

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        """The specs outside this transform, given those inside. Called once for each env that uses it."""
        return specs

    def observe(self, data: Columns) -> Columns:
        """Maps a state, or the result of a step (which also has `reward` and the flags)."""
        return data

    def invert(self, action: Any) -> Any:
        """Maps the caller's action to the simulator's."""
        return action

    def reset(self, inner: "Inner", rows: Tensor) -> Columns:
        """Starts episodes in the envs numbered `rows` (ascending) and returns their `len(rows)` states."""
        return self.observe(inner.reset(rows))

    def step(self, inner: "Inner", inputs: Columns, rows: Tensor) -> Columns:
        """Steps the envs numbered `rows` and returns their states, `reward`, `terminated` and `truncated`.

        `inputs` holds `action`, beside the state that the policy saw and whatever else it wrote. An env
        that is done is not reset here: `reset` is called for it once the whole chain has returned.
        """
        return self.observe(inner.step({**inputs, "action": self.invert(inputs["action"])}, rows))

    def statistics(self) -> dict[str, Tensor]:
        """The live buffers that this transform learns, as sums that workers can merge by adding."""
        return {}

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        """Applies `observe` to a stored batch and to its `next`, so that a buffer can call the transform."""
        data = from_tensordict(batch)
        following = data.pop("next", None)
        data = self.observe(data)
        if following is not None:
            data = {**data, "next": self.observe(following)}
        return to_tensordict(data, batch.batch_size)


class Inner:
    """The simulator and the earlier transforms as one transform sees them, with that transform's memory."""

    def __init__(
        self,
        env: Any,
        specs: EnvSpecs,
        reset: Callable[[Tensor], Columns],
        step: Callable[[Columns, Tensor], Columns],
    ) -> None:
        self.env = env
        """The `Env`, for `num_envs`, `device`, `training`, `generator` and `call`."""
        self.specs = specs
        """The specs inside this transform."""
        self.reset = reset
        """`reset(rows)` gives the first states of new episodes in those envs."""
        self.step = step
        """`step(inputs, rows)` steps those envs only. `inputs` needs no more than `action`."""
        self.memory: Columns = {}
        """What `remember` stored, for all envs. Saved with the env, and emptied by `Env.reset`."""

    def remember(self, name: str, rows: Tensor, value: Any) -> None:
        """Keeps a tensor or columns for the envs numbered `rows`. Envs not yet written hold zeros."""
        count = self.env.num_envs
        if len(rows) < count:
            if name not in self.memory:
                self.memory[name] = map_leaves(lambda x: x.new_zeros((count, *x.shape[1:])), value)
            value = put(self.memory[name], rows, value)
        self.memory[name] = value

    def recall(self, name: str, rows: Tensor) -> Any:
        """What was last remembered for the envs numbered `rows`. Do not change it in place."""
        value = self.memory[name]
        return value if len(rows) == self.env.num_envs else take(value, rows)

    def step_again(self, data: Columns, inputs: Columns, rows: Tensor, where: Tensor) -> Columns:
        """Continues the step that gave `data`, in the rows that `where` marks and that are not done.

        All arguments have `len(rows)` rows. Rewards add up; other entries are those of the last step taken.
        """
        chosen = (where & ~(data["terminated"] | data["truncated"])).nonzero()[:, 0]
        if len(chosen) == 0:
            return data
        whole = len(chosen) == len(rows)
        later = self.step(inputs, rows) if whole else self.step(take(inputs, chosen), rows[chosen])
        totals = {
            key: map_leaves(torch.add, later[key], data[key] if whole else take(data[key], chosen))
            for key in REWARDS
            if key in later
        }
        return {**later, **totals} if whole else put(data, chosen, {**later, **totals})
