import math

import numpy as np
import pytest
import torch
from buffer_data import assert_same, holding, seen, steps

from rl_buffers import (
    ConsumeOnce,
    EmptyError,
    Groups,
    Linear,
    Prioritized,
    Recent,
    ReplayBuffer,
    Slices,
    TopK,
    WithoutReplacement,
)


def assert_frequencies(values, weights):
    """A chi-square test, at five standard deviations."""
    weights = torch.as_tensor(weights, dtype=torch.float64)
    counts, expected = (
        torch.bincount(values.long(), minlength=len(weights)),
        weights / weights.sum() * len(values),
    )
    assert counts[weights == 0].sum() == 0
    freedom = int((weights > 0).sum()) - 1
    assert ((counts - expected) ** 2 / expected)[weights > 0].sum() < freedom + 5 * math.sqrt(2 * freedom)


def test_uniform_draws_every_written_row_alike():
    assert_frequencies(holding(steps(range(100)), 500).sample(50_000)["observation"], [1] * 100)


def test_uniform_stays_uniform_when_few_rows_can_be_drawn():
    buffer = holding(steps(range(2000)), 2000, unit=Slices(1, stride=50))
    assert_frequencies(buffer.sample(20_000)["observation"][:, 0], torch.arange(2000) % 50 == 0)


def test_the_seed_decides_the_draws():
    first, same, other = (holding(steps(range(100)), seed=seed).sample(20) for seed in (1, 1, 2))
    assert_same(first, same)
    assert first["index"].tolist() != other["index"].tolist()


def test_total_equals_the_sum_of_the_leaves_after_many_updates():
    buffer, rng = holding(steps(range(700)), 700, sampler=Prioritized(alpha=1)), np.random.default_rng(0)
    for _ in range(1000):
        count = rng.integers(1, 120)
        buffer.update_priority(rng.integers(700, size=count), rng.random(count) * 1e-3)
    buffer.update_priority([5], [1e8])
    buffer.update_priority([5], [1e-3])
    assert buffer._index.total == pytest.approx(math.fsum(buffer.priority(range(700)).tolist()), rel=1e-14)


def test_draws_follow_the_priorities_and_never_hit_an_empty_row():
    priorities = torch.arange(99.0, -1, -1)
    buffer = holding(steps(range(100)), 500, sampler=Prioritized(alpha=0.5, beta=1))
    buffer.update_priority(torch.arange(100), priorities)
    assert [buffer._index.locate(fraction) for fraction in (0.0, 1.0, 1.5)] == [0, 98, 98]
    batch = buffer.sample(100_000)
    assert_frequencies(batch["observation"], priorities.sqrt())
    torch.testing.assert_close(batch["weight"], priorities[batch["index"]].rsqrt())


@pytest.mark.parametrize("bad", [math.nan, math.inf, -1.0, -1e-9, 1e300])
def test_a_bad_priority_changes_nothing(bad):
    buffer = holding(steps(range(3)), sampler=Prioritized(epsilon=1e-3))
    with pytest.raises(ValueError, match="finite"):
        buffer.update_priority([0, 1, 2], [5.0, bad, 5.0])
    with pytest.raises(ValueError, match="finite"):
        buffer.extend(steps(range(2)), priority=[5.0, bad])
    assert (len(buffer), buffer.priority([0, 1, 2]).tolist()) == (3, [1, 1, 1])


@pytest.mark.parametrize(
    ("index", "priority", "error", "message"),
    [
        ([0, 3], [2, 2], IndexError, "never gave out index 3"),
        ([0, -1], [2, 2], IndexError, "never gave out index -1"),
        ([0.0, 1.0], [2, 2], TypeError, "integers"),
        ([True, False], [2, 2], TypeError, "integers"),
        ([0, 1], [2, 2, 2], ValueError, r"shape \[3\], but \[2\]"),
        ([0, 1], [[2, 2], [2, 2]], ValueError, r"shape \[2, 2\]"),
        ([0, 1], ["a", "b"], TypeError, "real numbers"),
    ],
)
def test_a_bad_update_changes_nothing(index, priority, error, message):
    buffer = holding(steps(range(3)), sampler=Prioritized())
    with pytest.raises(error, match=message):
        buffer.update_priority(index, priority)
    assert buffer.priority([0, 1, 2]).tolist() == [1, 1, 1]


def test_priorities_may_be_a_column_in_a_graph_or_bfloat16():
    buffer = holding(steps(range(3)), sampler=Prioritized(epsilon=0.5))
    buffer.update_priority(torch.tensor([0, 1]), torch.tensor([[2.0], [3.0]], requires_grad=True) * 1)
    buffer.update_priority(torch.tensor(2), torch.tensor(4, dtype=torch.bfloat16))
    assert buffer.priority([0, 1, 2]).tolist() == [2.5, 3.5, 4.5]


def test_an_update_to_an_evicted_row_is_dropped_and_counted():
    buffer = holding(steps(range(4)), 4, sampler=Prioritized())
    buffer.add(steps([4])[0])
    buffer.update_priority([0], [50.0])
    assert (buffer.dropped_updates, buffer.priority([1, 2, 3, 4]).tolist()) == (1, [1, 1, 1, 1])


@pytest.mark.parametrize("evicted", [True, False])
def test_a_new_row_does_not_inherit_a_priority_that_is_gone(evicted):
    buffer = holding(steps(range(4)), 4 if evicted else 9, sampler=Prioritized())
    buffer.update_priority(range(4), [1e6, 0.01, 0.01, 0.01])
    if not evicted:
        buffer.update_priority([0], [0.01])
    assert buffer.priority(buffer.add(steps([4])[0])) == 0.01


def test_all_priorities_at_zero_is_an_error():
    buffer = holding(steps(range(2)), sampler=Prioritized())
    buffer.update_priority([0, 1], 0.0)
    with pytest.raises(EmptyError, match="priority 0"):
        buffer.sample(1)


def test_alpha_and_beta_follow_their_schedules_and_assignments():
    buffer = ReplayBuffer(2, sampler=Prioritized(Linear(1, 0.5, 2), Linear(0, 1, 2)), seed=0)
    buffer.extend(steps(range(2)), priority=[1, 16])
    lightest = [buffer.sample(50)["weight"].min().item() for _ in range(4)]
    assert lightest == pytest.approx([1, 16 ** -(0.75 * 0.5), 0.25, 0.25])
    buffer.sampler.alpha, buffer.sampler.beta = 1, 0.25
    assert buffer.sample(50)["weight"].min() == 0.5
    with pytest.raises(ValueError, match="beta must lie between 0 and 1"):
        buffer.sampler.beta = 2


def test_a_slice_mixes_the_priorities_of_its_valid_steps():
    unit = Slices(3, pad=True, burn_in=1)
    buffer = holding(steps(range(3), terminated=[2]), unit=unit, sampler=Prioritized(eta=0.5))
    buffer.update_priority([[0, 1, 2, 2]], [[100, 2, 6, math.nan]])
    assert buffer.priority([0, 1, 2]).tolist() == [1, 0.5 * 6 + 0.5 * 4, 1]
    buffer.update_priority([[0, 1, 2, 2]], [[7]])
    assert buffer.priority([1]) == 7
    with pytest.raises(ValueError, match="not negative"):
        buffer.update_priority([[0, 1, 2, 2]], [[1, -2, 6, 1]])


def test_recent_halves_with_age_however_long_it_runs():
    buffer = ReplayBuffer(12, sampler=Recent(half_life=2), seed=0)
    for _ in range(43):  # The last of these rescales the priorities.
        buffer.extend(steps(range(12)))
    assert_frequencies(buffer.sample(50_000)["observation"], 2 ** (torch.arange(12) / 2))


def test_stale_rows_are_not_drawn():
    buffer = holding(steps(range(4), policy_version=torch.tensor([3, 0, 2, 1])), max_staleness=1)
    assert seen(buffer.sample(50)) == {0, 2}
    buffer.policy_version = 5
    with pytest.raises(EmptyError, match="max_staleness"):
        buffer.sample(1)


def test_one_stale_member_retires_its_group():
    data = steps(range(4), group=torch.tensor([0, 0, 1, 1]), policy_version=torch.tensor([3, 0, 3, 3]))
    assert seen(holding(data, unit=Groups(2), max_staleness=1).sample(20)) == {(2, 3)}


def test_prefetched_batches_do_not_outlive_the_staleness_bound():
    buffer = holding(steps([0], policy_version=torch.tensor([0])), max_staleness=0, prefetch=2, batch_size=4)
    buffer.sample()
    buffer.extend(steps([1], policy_version=torch.tensor([1])))
    assert seen(buffer.sample()) == {1}


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_each_pass_is_one_epoch_in_a_new_order(drop_last, sizes, prefetch):
    buffer = holding(steps(range(10)), sampler=WithoutReplacement(drop_last), batch_size=4, prefetch=prefetch)
    epochs = [[batch["index"] for batch in buffer] for _ in range(2)]
    for epoch in epochs:
        assert [len(ids) for ids in epoch] == sizes
        assert len(torch.cat(epoch).unique()) == sum(sizes)
    assert torch.cat(epochs[0]).tolist() != torch.cat(epochs[1]).tolist()


def test_consume_once_waits_for_a_whole_batch():
    buffer = holding(steps(range(5)), sampler=ConsumeOnce())
    first = seen(buffer.sample(3))
    with pytest.raises(EmptyError, match="of which 2 can be drawn"):
        buffer.sample(3)
    buffer.extend(steps([5]))
    assert seen(buffer.sample(3)) == set(range(6)) - first


def test_top_k_keeps_the_best_rows_and_turns_away_worse_ones():
    buffer = holding(steps([5, 1, 7, 3]), 3, eviction=TopK("observation"))
    assert buffer.add(steps([2])[0]) == -1
    with pytest.raises(ValueError, match="NaN"):
        buffer.extend(steps([9, math.nan]))
    assert buffer.get()["observation"].tolist() == [5, 7, 3]


def test_a_row_that_is_turned_away_takes_no_place_in_a_group():
    data = steps([1, 2, 3, 0, 4], group=torch.tensor([8, 9, 7, 7, 7]))
    assert seen(holding(data, 3, unit=Groups(2), eviction=TopK("observation")).sample(5)) == {(3, 4)}


def test_top_k_per_prompt_keeps_groups_whole_across_a_load(tmp_path):
    options = {"eviction": TopK("observation", k=2, per="prompt"), "unit": Groups(2, "prompt")}
    holding(steps([1, 10, 2, 30, 3], prompt=torch.tensor([7, 8, 7, 8, 7])), **options).save(tmp_path)
    buffer = ReplayBuffer.load(tmp_path)
    buffer.extend(steps([20, 0], prompt=torch.tensor([8, 7])))
    assert {tuple(sorted(group)) for group in seen(buffer.sample(30))} == {(2, 3), (20, 30)}
