"""The replay ring for GPUs, against the replay buffer. Its code is the same on any device."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from tensordict import TensorDict

from rl_buffers import NStep, ReplayBuffer
from rl_trainers.sources.resident import _gaps
from rl_trainers.sources.ring import Priorities, Ring

CPU = torch.device("cpu")


def steps(envs, time):
    terminated, truncated = torch.rand(2, envs, time) < 0.15
    done = terminated | truncated
    outcome = {"observation": torch.randn(envs, time), "reward": torch.randn(envs, time), "done": done}
    data = {
        "observation": torch.randn(envs, time),
        # Some episodes start although the one before was never ended, as after an env's restart.
        "is_init": done.roll(1, 1) | (torch.rand(envs, time) < 0.1),
        "env_id": torch.arange(envs).unsqueeze(1).repeat(1, time),
        "next": outcome | {"terminated": terminated, "truncated": truncated},
    }
    return TensorDict(data, [envs, time])


def flat(rollout):
    return rollout.transpose(0, 1).reshape(-1)


@given(envs=st.integers(1, 3), spare=st.integers(0, 9), n=st.integers(2, 4), rounds=st.integers(1, 8))
def test_n_step_rows_are_those_of_the_buffer_also_in_a_ring_filled_from_it(envs, spare, n, rounds):
    torch.manual_seed(spare)
    capacity, rollouts = 2 * envs + spare, steps(envs, 2 * rounds).split(2, 1)
    buffer = ReplayBuffer(capacity, unit=NStep(n, 0.9))
    rings = [Ring(capacity, flat(rollouts[0]), n, 0.9, None) for _ in range(2)]
    for number, rollout in enumerate(rollouts):
        if number == rounds - 1 and len(buffer):
            rows = buffer.get().exclude("index")
            rings[1].written = rings[0].written - len(rows)
            rings[1].write(rows, _gaps(rows["env_id"], envs))
        buffer.extend(rollout)
        for ring in rings[: 1 + (number == rounds - 1)]:
            ring.write(flat(rollout), envs)
    expected = buffer.sample(200)
    expected["index"] %= capacity
    for ring in rings:
        torch.testing.assert_close(ring.read(expected["index"]).to_dict(), expected.to_dict())


def test_uniform_draws_cover_the_written_rows_alone():
    rows = flat(steps(2, 3))
    ring = Ring(50, rows, 1, 0.9, None)
    ring.write(rows, 2)
    assert ring.sample(500, 0.0)["index"].unique().tolist() == list(range(6))


def test_draws_follow_the_priorities_and_weights_correct_for_them():
    priorities, values = Priorities(50, 0.5, CPU), torch.arange(1.0, 24.0).square()
    priorities.admit(torch.arange(23), None)
    priorities.update(torch.arange(23), values)
    slots, weights = priorities.draw(20_000, 0.4)
    assert chisquare(slots.bincount(), 20_000 * torch.arange(1.0, 24.0).double() / 276).pvalue > 0.001
    torch.testing.assert_close(weights, (slots + 1.0) ** -0.4)


@given(capacity=st.integers(1, 40), sizes=st.lists(st.integers(1, 40), min_size=1, max_size=8))
def test_new_rows_get_the_highest_priority_of_those_that_stay(capacity, sizes):
    torch.manual_seed(capacity)
    priorities, model, written = Priorities(capacity, 1.0, CPU), torch.zeros(capacity).double(), 0
    for size in sizes:
        slots = torch.arange(written, written := written + min(size, capacity)) % capacity
        model[slots] = 0
        model[slots] = model.max().item() or 1.0
        priorities.admit(slots, None)
        torch.testing.assert_close(priorities.values[:capacity], model)
        assert priorities._sums.sum() == pytest.approx(model.sum())
        drawn, weights = priorities.draw(3, 1.0)
        torch.testing.assert_close(weights.double(), model[model > 0].min() / model[drawn], atol=1e-6, rtol=0)
        given = torch.rand(capacity)[drawn] * 100
        priorities.update(drawn, given)
        model[drawn] = given.double() + 1e-6


def test_priorities_that_are_not_finite_lead_to_no_slot_outside_the_ring():
    priorities = Priorities(10, 0.6, CPU)
    priorities.admit(torch.arange(4), None)
    priorities.update(torch.arange(2), torch.tensor([torch.nan, torch.inf]))
    assert priorities.draw(100, 0.4)[0].unique().tolist() == [2, 3]
    priorities.update(torch.arange(4), torch.full((4,), torch.nan))
    assert priorities.draw(100, 0.4)[0].max() < 10
