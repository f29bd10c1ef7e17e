"""Successors and n-step returns inside padded slices."""

import pytest
import torch
from tensordict import TensorDict

from rl_trainers.algorithms.online.sequences import n_step_within, with_last_successor

MASK = torch.tensor([[True, True, True, True], [True, True, False, False], [True, True, False, False]])


def test_n_step_returns_stop_at_the_end_and_bootstrap_unless_terminated():
    reward = torch.where(MASK, 1.0, 100.0)
    terminated = torch.zeros_like(MASK)
    terminated[2, 1:] = True
    successor = TensorDict(terminated=terminated, value=torch.full((3, 4), 20.0), batch_size=(3, 4))
    rows = n_step_within(reward, MASK, successor, 3, 0.9)
    target = rows["reward"] + rows["discount"] * rows["value"]
    assert target[:, 0].tolist() == pytest.approx([17.29, 18.1, 1.9])
    assert target[0].tolist() == pytest.approx([17.29, 17.29, 18.1, 19])


def test_each_valid_step_is_followed_by_its_true_successor():
    seen = torch.tensor([[0, 1, 2, 3], [10, 11, 11, 11], [20, 21, 21, 21]])
    entries = {"observation": seen, "next": {"observation": seen + 1}, "mask": MASK}
    slices = TensorDict(entries | {"is_init": seen % 10 == 0, "memory": torch.zeros(3, 4, 1)}, (3, 4))
    sequence = with_last_successor(slices)
    assert torch.equal(sequence["observation"][:, :-1][MASK], seen[MASK])
    assert torch.equal(sequence["observation"][:, 1:][MASK], seen[MASK] + 1)
    assert not sequence["is_init"][:, 1:].any()
