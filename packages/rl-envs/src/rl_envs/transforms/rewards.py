"""Rewards that come from a goal or a reference policy, and a return to aim for."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_specs import Unbounded

from ..columns import Columns, Key, assign, lookup
from ..specs import EnvSpecs
from ..transform import Inner
from .entries import Live, Replayable, example, state_spec_at, with_spec, wrapped
from .images import Frozen


class GoalDistance(Replayable):
    """Replaces the reward by minus the Euclidean distance from the entry `key` to a goal.

    `goal` is a tensor, or the key of another entry. With `progress`, the reward is the distance gained in the
    step. After `Encode`, these are the rewards of R3M and of VIP.
    """

    def __init__(self, goal: Tensor | Key, key: Key = "observation", progress: bool = False) -> None:
        super().__init__()
        self.goal, self.key, self.progress = goal, key, progress
        self._needs = (key,) if isinstance(goal, Tensor) else (key, goal)

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        for key in self._needs:
            state_spec_at(specs, key)
        self._distance(example(specs.state))
        return with_spec(specs, "reward", Unbounded(), state=False)

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        state = inner.reset(rows)
        inner.remember("distance", rows, self._distance(state))
        return state

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        data = inner.step(inputs, rows)
        before, after = inner.recall("distance", rows), self._distance(data)
        inner.remember("distance", rows, after)
        return {**data, "reward": before - after if self.progress else -after}

    def _replay(self, steps: Columns) -> Columns:
        after = self._distance(steps["next"])
        return assign(steps, ("next", "reward"), self._distance(steps) - after if self.progress else -after)

    def _distance(self, data: Columns) -> Tensor:
        value = lookup(data, self.key)
        goal = self.goal[None] if isinstance(self.goal, Tensor) else lookup(data, self.goal)
        if not isinstance(value, Tensor) or not isinstance(goal, Tensor) or value.shape[1:] != goal.shape[1:]:
            found = [list(each.shape[1:]) if isinstance(each, Tensor) else "a dict" for each in (value, goal)]
            raise ValueError(
                f"{self.key!r} and the goal must be tensors of one shape, not {found[0]} and {found[1]}."
            )
        return (value.float() - goal.to(value.device, torch.float32)).reshape(len(value), -1).norm(dim=1)


class KLPenalty(Replayable):
    """Subtracts `coef` times `log_prob - reference(state)` from the reward, and records that as `kl`.

    `reference` takes the state with the policy's action and gives that action's log-probability `[env]`, so
    this transform belongs after those that change either. An env in evaluation gives raw rewards.
    """

    _needs = ("log_prob", "action", "reward")

    def __init__(self, reference: Callable[[TensorDictBase], Tensor], coef: float = 0.1) -> None:
        super().__init__()
        self._reference, self.coef = Frozen(reference), coef

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        if specs.reward.ndim:
            raise ValueError(f"KLPenalty needs one reward a step, not shape {list(specs.reward.shape)}.")
        return with_spec(with_spec(specs, "reward", Unbounded(), state=False), "kl", Unbounded(), state=False)

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        kl = self._estimate(inputs) if inner.env.training else torch.zeros(len(rows), device=rows.device)
        return self._penalized(inner.step(inputs, rows), kl)

    def _replay(self, steps: Columns) -> Columns:
        return {**steps, "next": self._penalized(steps["next"], self._estimate(steps))}

    def _estimate(self, inputs: Columns) -> Tensor:
        if "log_prob" not in inputs:
            raise ValueError("KLPenalty needs a policy that writes 'log_prob'.")
        own = inputs["log_prob"].detach()
        reference = self._reference(wrapped(inputs, len(own)), own.device)
        if own.ndim != 1 or reference.shape != own.shape:
            shapes = f"{list(own.shape)} and {list(reference.shape)}"
            raise ValueError(f"'log_prob' and the reference must give one number for each env, not {shapes}.")
        return (own - reference).float()

    def _penalized(self, data: Columns, kl: Tensor) -> Columns:
        return {**data, "reward": data["reward"] - self.coef * kl, "kl": kl}


class TargetReturn(Live):
    """Shows at `out` the return still to be earned, for a Decision Transformer.

    That is `target` less the episode's rewards so far.
    """

    def __init__(self, target: Any, out: Key = "target_return") -> None:
        super().__init__()
        self.target, self.out = torch.as_tensor(target, dtype=torch.float32), out

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        if self.target.shape not in ((), specs.reward.shape):
            raise ValueError(
                f"The target has shape {list(self.target.shape)}, unlike the reward {specs.reward}."
            )
        return with_spec(specs, self.out, Unbounded(specs.reward.shape), state=True)

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        left = inner.specs.reward.zero((len(rows),)) + self.target.to(rows.device)
        inner.remember("left", rows, left)
        return assign(inner.reset(rows), self.out, left)

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        data = inner.step(inputs, rows)
        left = inner.recall("left", rows) - data["reward"]
        inner.remember("left", rows, left)
        return assign(data, self.out, left)
