"""Envs made from what a user already has: a learned model, or labelled data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl_specs import Categorical, Composite, Spec, infer

from ..columns import Columns, from_tensordict, leaves, map_leaves, take, to_tensordict
from ..specs import EnvSpecs
from ..tensor_env import TensorEnv


class _Rows:
    """A tensor, array, list, dict or TensorDict with one example a row."""

    def __init__(self, data: Any, device: torch.device | str, name: str) -> None:
        self.columns = map_leaves(
            lambda leaf: torch.as_tensor(leaf, device=device).detach(), from_tensordict(data)
        )
        lengths = {leaf.shape[:1].numel() if leaf.ndim else 0 for _, leaf in leaves(self.columns)}
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError(
                f"{name} must have one or more rows, as many in each entry, not {sorted(lengths)}."
            )
        self.count = lengths.pop()
        self.spec = infer(self.columns, batch_ndim=1)

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.randint(self.count, (count,), generator=generator, device=generator.device)


class Model(TensorEnv):
    """Imagines episodes with `model(observation, action) -> (observation, reward)` or `(..., terminated)`.

    Episodes begin at random rows of `starts`. Observations and actions may be tensors or TensorDicts, so the
    observation can be a latent state. The model is the caller's: it is neither moved nor saved.
    """

    def __init__(
        self,
        *,
        model: Callable[[Any, Any], tuple[Any, ...]],
        starts: Any,
        action_spec: Spec,
        max_steps: int | None = None,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        self.model, self._starts = model, _Rows(starts, device, "starts")
        specs = EnvSpecs(Composite(observation=self._starts.spec), action_spec)
        super().__init__(specs, num_envs=num_envs, device=device, max_steps=max_steps)

    def set_starts(self, starts: Any) -> None:
        """Replaces the observations at which later episodes begin."""
        rows = _Rows(starts, self.device, "starts")
        if rows.spec != self._starts.spec:
            raise ValueError(f"The new starts hold {rows.spec}, but this env shows {self._starts.spec}.")
        self._starts = rows

    def initial(self, count: int) -> Columns:
        return {"observation": take(self._starts.columns, self._starts.sample(count, self.generator))}

    def transition(self, state: Columns, action: Any) -> Columns:
        count = len(next(leaves(action))[1])
        inputs = to_tensordict({"observation": state["observation"], "action": action}, (count,))
        result = self.model(inputs["observation"], inputs["action"])
        if not isinstance(result, tuple) or len(result) not in (2, 3):
            raise ValueError(
                "The model must return (observation, reward) or (observation, reward, terminated)."
            )
        reward = _per_env("reward", result[1], count).float()
        ended = _per_env("terminated", result[2], count) if result[2:] else torch.zeros_like(reward).bool()
        return {"observation": from_tensordict(result[0]), "reward": reward, "terminated": ended}


class Bandit(TensorEnv):
    """Shows a random row of `features`, and pays 1 for the action that equals its label.

    Instead of `labels`, `rewards` `[row, action]` may give what each action pays.
    """

    def __init__(
        self,
        *,
        features: Any,
        labels: Any = None,
        rewards: Any = None,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        if (labels is None) == (rewards is None):
            raise ValueError("A bandit takes either labels or rewards.")
        self._features = _Rows(features, device, "features")
        self._answers = answers = torch.as_tensor(labels if rewards is None else rewards, device=device)
        if answers.ndim != (1 if rewards is None else 2) or len(answers) != self._features.count:
            raise ValueError(
                f"{self._features.count} rows of features need labels [row] or rewards [row, action], "
                f"not shape {list(answers.shape)}."
            )
        if rewards is None and (answers.is_floating_point() or answers.min() < 0):
            raise ValueError("Labels must be integers from 0.")
        if not answers.isfinite().all():
            raise ValueError(
                "The rewards hold NaN or infinity; each action needs a known reward in each row."
            )
        actions = Categorical(int(answers.max()) + 1 if rewards is None else answers.shape[1])
        specs = EnvSpecs(Composite(observation=self._features.spec), actions)
        super().__init__(specs, num_envs=num_envs, device=device)

    def initial(self, count: int) -> Columns:
        row = self._features.sample(count, self.generator)
        return {"observation": take(self._features.columns, row), "row": row}

    def transition(self, state: Columns, action: Tensor) -> Columns:
        answer = self._answers[state["row"]]
        reward = answer == action if answer.ndim == 1 else answer.gather(1, action[:, None])[:, 0]
        return {**state, "reward": reward.float(), "terminated": torch.ones_like(action, dtype=torch.bool)}


def _per_env(name: str, value: Tensor, count: int) -> Tensor:
    if value.shape not in ((count,), (count, 1)):
        raise ValueError(f"The model's {name} has shape {list(value.shape)}, but should have [{count}].")
    return value.reshape(count)
