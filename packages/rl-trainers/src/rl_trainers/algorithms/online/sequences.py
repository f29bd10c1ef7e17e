"""Successors and n-step returns inside replayed slices `[batch, time]`, each of which lies in one episode.

A buffer can form n-step rows itself, but a memory must first read the successors in their true order.
"""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_buffers import n_step_return


def with_last_successor(slices: TensorDict) -> TensorDict:
    """What a trunk reads, `[batch, time + 1]`: each valid step is followed by its next observation."""
    rows, time, last_valid = _positions(slices.get("mask"), extra=1)
    steps = slices.select("observation", "is_init", "memory")
    # Padding repeats the last valid step, so the last column always holds that step's outcome.
    last = steps[:, -1:].set("observation", slices.get(("next", "observation"))[:, -1:])
    last.set("is_init", torch.zeros_like(last.get("is_init")))
    joined: Any = torch.cat((steps, last), 1)
    return joined[rows, torch.where(time <= last_valid, time, -1)]


def over_n_steps(inputs: TensorDict, mask: Tensor | None, config: Any) -> TensorDict:
    """Gives a loss's inputs n-step returns, if they are slices. For single steps the buffer has done so."""
    if mask is None or config.n_step == 1:
        return inputs
    later = [key for key in inputs.sorted_keys if str(key).startswith("next")]
    successor, reward = inputs.select("terminated", *later), inputs.get("reward")
    return inputs.update(n_step_within(reward, mask, successor, config.n_step, config.gamma))


def as_single_steps(slices: TensorDict, reward: Tensor, gamma: float) -> tuple[TensorDict, Tensor]:
    """Each slice as one step from its start to its end, with a `discount`; and the sum of its rewards."""
    terminated = slices.get(("next", "terminated"))
    # A hindsight goal may be reached before the slice ends.
    count = (slices.get("mask") & (terminated.cumsum(1) == terminated.long())).sum(1)
    outcome = slices.get("next")[torch.arange(len(count), device=count.device), count - 1]
    total, discount = n_step_return(reward, count, outcome.get("terminated"), gamma=gamma)
    return slices.exclude("mask", "next")[:, 0].set("next", outcome).set("discount", discount), total


def n_step_within(
    reward: Tensor, mask: Tensor, successor: TensorDict, n: int, gamma: float
) -> dict[str, Any]:
    """Each step's `successor` entries n steps on, with `reward` and `discount` to match.

    Near a row's last valid step, fewer steps are taken.
    """
    rows, time, last_valid = _positions(mask)
    reached = torch.maximum((time + n - 1).minimum(last_valid), time)
    windows = (time.unsqueeze(1) + torch.arange(min(n, len(time)), device=mask.device)).clamp(
        max=len(time) - 1
    )
    successor = successor[rows, reached]
    total, discount = n_step_return(
        reward[:, windows], reached - time + 1, successor.get("terminated"), gamma=gamma
    )
    return {**successor, "reward": total, "discount": discount}


def _positions(mask: Tensor, extra: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """Row numbers as a column, times as a row, and each row's last valid time as a column."""
    rows, time = (torch.arange(size, device=mask.device) for size in (len(mask), mask.shape[1] + extra))
    return rows.unsqueeze(1), time, torch.where(mask, time[: mask.shape[1]], 0).amax(1, keepdim=True)
