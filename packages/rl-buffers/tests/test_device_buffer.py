"""The buffer for GPUs, against the replay buffer. Its code is the same on any device."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from rl_buffers import (
    DeviceBuffer,
    EmptyError,
    Linear,
    NStep,
    Prioritized,
    ReplayBuffer,
    Slices,
    TopK,
    n_step_return,
)
from rl_buffers.ring import Priorities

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


@given(envs=st.integers(1, 3), spare=st.integers(0, 9), n=st.integers(1, 4), rounds=st.integers(1, 8))
def test_n_step_rows_are_those_of_the_buffer_also_after_a_flush_and_a_new_start(envs, spare, n, rounds):
    torch.manual_seed(spare)
    capacity, rollouts = 2 * envs + spare, steps(envs, 2 * rounds).split(2, 1)
    buffer, *hosts = (ReplayBuffer(capacity, unit=NStep(n, 0.9)) for _ in range(3))
    unbroken, resumed = map(DeviceBuffer, hosts)
    for number, rollout in enumerate(rollouts):
        if number == rounds - 1:
            resumed = DeviceBuffer(resumed.flush())
        for each in (buffer, unbroken, resumed):
            each.extend(rollout)
    known = buffer.sample(1000)
    by_slot = torch.zeros(capacity, dtype=torch.int64).scatter_(
        0, known["index"] % capacity, torch.arange(1000)
    )
    for each in (unbroken, resumed):
        batch = each.sample(100)
        expected = known[by_slot[batch["index"]]].set("index", batch["index"])
        torch.testing.assert_close(batch.to_dict(), expected.to_dict())
        torch.testing.assert_close(each.flush().get().to_dict(), buffer.get().to_dict())


def test_uniform_samples_cover_the_written_rows_alone():
    buffer = DeviceBuffer(ReplayBuffer(50))
    with pytest.raises(EmptyError):
        buffer.sample(1)
    buffer.extend(steps(2, 3))
    assert (len(buffer), buffer.sample(500)["index"].unique().tolist()) == (6, list(range(6)))


def test_priorities_get_their_epsilon_once_and_beta_follows_its_schedule():
    buffer = DeviceBuffer(ReplayBuffer(2, sampler=Prioritized(1, Linear(0, 1, 1), epsilon=0.5)))
    buffer.extend(steps(2, 1))
    buffer.update_priority(torch.arange(2), torch.tensor([0.5, 3.5]))
    assert [buffer.sample(200)["weight"].unique().tolist() for _ in range(2)] == [[1], [0.25, 1]]
    assert buffer.flush().priority(torch.arange(2)).tolist() == [1, 4]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"unit": Slices(2)}, "Slices"),
        ({"eviction": TopK("score")}, "eviction"),
        ({"max_staleness": 0}, "max_staleness"),
        ({"sampler": Prioritized(Linear(0, 1, 9))}, "alpha"),
    ],
)
def test_options_that_need_the_host_are_refused(options, named):
    with pytest.raises(ValueError, match=named):
        DeviceBuffer(ReplayBuffer(8, **options))


@pytest.mark.parametrize(
    "rollout", [steps(2, 1)[:, 0], steps(2, 5), steps(3, 1)], ids=["flat", "long", "wide"]
)
def test_a_rollout_of_another_shape_is_refused(rollout):
    buffer = DeviceBuffer(ReplayBuffer(8))
    buffer.extend(steps(2, 1))
    with pytest.raises(ValueError, match="Nothing was written"):
        buffer.extend(rollout)
    assert len(buffer) == 2


def test_an_n_step_return_ignores_what_lies_past_its_steps():
    rewards = torch.tensor([[1.0, 2.0, 4.0], [1.0, 2.0, torch.nan], [8.0, torch.inf, 0.0]])
    total, discount = n_step_return(
        rewards, torch.tensor([3, 2, 1]), torch.tensor([False, False, True]), gamma=0.5
    )
    assert (total.tolist(), discount.tolist()) == ([3, 2, 8], [0.125, 0.25, 0])


def test_samples_follow_the_priorities_and_weights_correct_for_them():
    torch.manual_seed(0)
    priorities, values = Priorities(50, 0.5, CPU), torch.arange(1.0, 24.0).square()
    priorities.admit(torch.arange(23), None)
    priorities.update(torch.arange(23), values.double())
    slots, weights = priorities.sample(20_000, 0.4)
    expected = 20_000 * torch.arange(1.0, 24.0) / 276
    # Chi-square with 22 degrees of freedom passes 48.3 once in a thousand times.
    assert ((slots.bincount() - expected).square() / expected).sum() < 48.3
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
        drawn, weights = priorities.sample(3, 1.0)
        torch.testing.assert_close(weights.double(), model[model > 0].min() / model[drawn], atol=1e-6, rtol=0)
        given = torch.rand(capacity)[drawn] * 100
        priorities.update(drawn, given.double())
        model[drawn] = given.double()


def test_priorities_that_are_not_finite_lead_to_no_slot_outside_the_ring():
    priorities = Priorities(10, 0.6, CPU)
    priorities.admit(torch.arange(4), None)
    priorities.update(torch.arange(2), torch.tensor([torch.nan, torch.inf]).double())
    assert priorities.sample(100, 0.4)[0].unique().tolist() == [2, 3]
    priorities.update(torch.arange(4), torch.full((4,), torch.nan).double())
    assert priorities.sample(100, 0.4)[0].max() < 10
