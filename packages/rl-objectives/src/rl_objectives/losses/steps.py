"""Reading a batch: key names, shape checks, padding and importance weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ..shapes import align, per_step

Key = str | tuple[str, ...]


@dataclass(frozen=True)
class Keys:
    """Where a loss finds each entry of a batch: a name, or a tuple of names for a nested entry.

    Args:
        observation, next_observation: What the actor or the Q-network reads, before and after the step.
        critic_observation, next_critic_observation: What the critic reads, by default the same. In
            Q-learning, the second is the target network's input.
        action, log_prob: The action taken, and its log-probability under the policy that took it.
        reward, terminated, truncated: The step's outcome.
        advantage, value_target, value: What `with_advantage` adds.
        search_policy: A tree search's shares of visits, for `AlphaZeroLoss`.
        expert: Holds the expert's observation and action, for `GAILLoss`.
        action_mask, next_action_mask: The legal actions. This and the following are used if the batch has
            them, and None ignores them.
        discount: Takes the place of `gamma` and `terminated` in an n-step row.
        mask: False on padding.
        weight: Each step's importance weight.
    """

    observation: Key = "observation"
    next_observation: Key = ("next", "observation")
    critic_observation: Key | None = None
    next_critic_observation: Key | None = None
    action: Key = "action"
    action_mask: Key | None = "action_mask"
    next_action_mask: Key | None = ("next", "action_mask")
    log_prob: Key = "log_prob"
    reward: Key = ("next", "reward")
    terminated: Key = ("next", "terminated")
    truncated: Key = ("next", "truncated")
    discount: Key | None = "discount"
    mask: Key | None = "mask"
    weight: Key | None = "weight"
    advantage: Key = "advantage"
    value_target: Key = "value_target"
    value: Key = "value"
    search_policy: Key = "search_policy"
    expert: Key = "expert"


def constant(value: Tensor) -> Tensor:
    """`value.detach()`, without the cost of an operation where there is nothing to detach."""
    return value.detach() if value.requires_grad else value


def map_tensors(function: Callable[..., Tensor], tree: Any, *others: Any) -> Any:
    """Applies `function` to the tensors of a tensor, dict or TensorDict, keeping its type and batch size."""
    if isinstance(tree, Tensor):
        return function(tree, *others)
    if isinstance(tree, TensorDictBase):
        return tree.apply(function, *others)
    return {
        name: map_tensors(function, part, *[other[name] for other in others]) for name, part in tree.items()
    }


class Steps:
    """One batch as a loss sees it. Per-step scalars have the batch's shape, and padding is harmless.

    Padding is replaced on the way in: a NaN dropped only from the result would still reach the gradients.
    """

    def __init__(self, batch: TensorDictBase, keys: Keys) -> None:
        if not isinstance(batch, TensorDictBase):
            raise TypeError(
                f"Found a {type(batch).__name__}, but a loss takes a TensorDict with a batch size."
            )
        self.batch, self.keys, self.shape = batch, keys, batch.batch_size
        mask = self._find(keys.mask)
        self.mask = None if mask is None else per_step(keys.mask, mask, self.shape).bool()
        self._count = None if self.mask is None else self.mask.sum().clamp(min=1)
        self.weight = self.optional_scalar(keys.weight)

    def _find(self, key: Key | None) -> Any:
        return None if key is None else self.batch.get(key, None)

    def _require(self, key: Key) -> Any:
        value = self.batch.get(key, None)
        if value is None:
            found = sorted(self.batch.keys(include_nested=True, leaves_only=True), key=str)
            raise KeyError(f"The batch has no {key!r}, only {found}. Add it, or name another entry in Keys.")
        return value

    def _pad(self, tree: Any, fill: bool) -> Any:
        mask = self.mask
        if mask is None or tree is None:
            return tree
        return map_tensors(lambda value: value.masked_fill(~align(mask, value), fill), tree)

    def valid(self, value: Tensor) -> Tensor:
        """A per-step `value` with zeros at the padded steps."""
        return value if self.mask is None else torch.where(self.mask, value, False)

    def mean(self, value: Tensor) -> Tensor:
        """The mean of a per-step `value` over the valid steps; 0 if there are none."""
        return value.mean() if self._count is None else self.valid(value).sum() / self._count

    def scalar(self, key: Key) -> Tensor:
        """An entry with one number for each step, as a constant."""
        return self.valid(constant(per_step(key, self._require(key), self.shape)))

    def optional_scalar(self, key: Key | None) -> Tensor | None:
        return None if key is None or self._find(key) is None else self.scalar(key)

    def entry(self, key: Key) -> Any:
        """An entry of any shape, with zeros at the padded steps."""
        return self._pad(self._require(key), False)

    def action(self) -> Any:
        return self.entry(self.keys.action)

    def action_mask(self, *, following: bool = False) -> Any:
        return self._pad(self._find(self.keys.next_action_mask if following else self.keys.action_mask), True)

    def observation(self, *, following: bool = False) -> Any:
        return self._finite(self._require(self.keys.next_observation if following else self.keys.observation))

    def critic_observation(self, *, following: bool = False) -> Any:
        key = self.keys.next_critic_observation if following else self.keys.critic_observation
        return self.observation(following=following) if key is None else self._finite(self._require(key))

    def _finite(self, observation: Any) -> Any:
        """Zeroes what is not finite in padded steps. The rest stays, as a network may read it as context."""
        mask = self.mask
        if mask is None:
            return observation

        def clean(value: Tensor) -> Tensor:
            if not value.is_floating_point():
                return value
            return torch.where(align(mask, value), value, value.detach().nan_to_num(0.0, 0.0, 0.0))

        return map_tensors(clean, observation)

    def discount(self, gamma: float, dtype: torch.dtype) -> Tensor:
        """The factor on the next value: the batch's own for n-step rows, else `gamma`; 0 if terminated."""
        discount = self.optional_scalar(self.keys.discount)
        if discount is not None:
            return discount
        return self.scalar(self.keys.terminated).logical_not().to(dtype) * gamma

    def backup(self, next_value: Tensor, gamma: float) -> Tensor:
        """Reward plus discounted `next_value`, which is `[*batch]` or `[*batch, atoms]`."""
        reward = align(self.scalar(self.keys.reward), next_value)
        discount = self.optional_scalar(self.keys.discount)
        if discount is None:
            ended, target = self.scalar(self.keys.terminated).bool(), reward.add(next_value, alpha=gamma)
        else:
            ended, target = discount.logical_not(), reward.addcmul(align(discount, next_value), next_value)
        # Select instead of multiplying: a terminal observation may give a NaN value.
        return torch.where(align(ended, next_value), reward, target)

    def chosen(self, actions: int) -> Tensor:
        """The discrete action as an index, whether the batch holds indices or one-hot vectors."""
        action = self.action()
        if action.shape == (*self.shape, actions):
            return action.max(-1).indices
        return per_step(self.keys.action, action, self.shape).long()
