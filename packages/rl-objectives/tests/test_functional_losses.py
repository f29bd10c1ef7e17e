"""Surrogates, baselines and value losses against worked numbers and float64 loops."""

import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from rl_objectives import functional as rl


def test_clipping_removes_the_gradient_only_where_the_policy_has_gained():
    log_ratio = tensor([1.5, 1.5, 0.5, 0.5, 1.1, 1.25]).log().requires_grad_()
    loss = rl.clipped_surrogate(log_ratio, tensor([1.0, -1, 1, -1, 2, 1]), clip=0.2, clip_high=0.3)
    assert_close(loss, tensor([-1.3, 1.5, -0.5, 0.8, -2.2, -1.25]))
    assert_close(torch.autograd.grad(loss.sum(), log_ratio)[0], tensor([0, 1.5, -0.5, 0, -2.2, -1.25]))


def test_surrogates_stay_finite_at_extreme_ratios():
    log_ratio, advantage = tensor([200.0, 200, -200]).requires_grad_(), tensor([1.0, -1, 1])
    loss = rl.clipped_surrogate(log_ratio, advantage) + rl.kl_surrogate(log_ratio, advantage, coef=1.0)
    assert loss.isfinite().all()
    assert torch.autograd.grad(loss.sum(), log_ratio)[0].isfinite().all()


def test_sampled_kl_averages_to_the_exact_divergence():
    p, q = tensor([0.1, 0.2, 0.7]), tensor([0.5, 0.3, 0.2])
    assert_close((q * rl.sampled_kl(p.log() - q.log())).sum(), (q * (q / p).log()).sum())


def test_standardize_counts_only_valid_elements():
    value, mask = tensor([1.0, 2, 3, torch.nan]), tensor([True, True, True, False])
    assert_close(rl.standardize(value, mask), tensor([-1.0, 0, 1, 0]))
    assert_close(rl.standardize(value[:3]), tensor([-1.0, 0, 1]))
    assert rl.standardize(value[:1]) == 0
    assert (rl.standardize(value, torch.zeros_like(mask)) == 0).all()


def test_group_advantage_standardises_within_each_prompt():
    rewards = tensor([[1, 2, 3], [10, 30, 50]])
    assert_close(rl.group_advantage(rewards), tensor([[-1.0, 0, 1], [-1, 0, 1]]))
    assert_close(rl.group_advantage(rewards, scale=False), tensor([[-1.0, 0, 1], [-20, 0, 20]]))
    assert_close(rl.group_advantage(rewards, scale=False, leave_one_out=True)[0], tensor([-1.5, 0, 1.5]))


def test_missing_rewards_are_left_out_of_their_group():
    rewards = torch.full((3, 8), torch.nan)
    rewards[0, 2] = 5.0
    rewards[1, :3] = tensor([1.0, 2, 3])
    expected = torch.zeros(3, 8)
    expected[1, :3] = tensor([-1.0, 0, 1])
    assert_close(rl.group_advantage(rewards), expected)


def test_equal_rewards_give_exactly_no_signal():
    assert (rl.group_advantage(torch.rand(50, 1).mul(1000).expand(50, 7)) == 0).all()


def test_projection_matches_the_triangular_kernel():
    atoms = torch.randn(5, 5, dtype=torch.float64) * 3
    atoms[0] = torch.arange(-2, 3)  # exactly on the support, where floor and ceiling are the same atom
    probs = torch.randn_like(atoms).softmax(-1)
    expected = torch.zeros_like(atoms)
    for row in range(5):
        for i in range(5):
            for atom, mass in zip(atoms[row].clamp(-2, 2), probs[row], strict=True):
                expected[row, i] += mass * max(0.0, 1 - abs(atom - (i - 2)))
    assert_close(rl.categorical_projection(atoms, probs, -2, 2), expected)
    assert_close(expected[0], probs[0])


def test_projection_passes_a_nan_on():
    assert rl.categorical_projection(tensor([torch.nan, 0]), tensor([0.5, 0.5]), 0, 1).isnan().any()


def test_categorical_mean_weighs_the_support():
    assert_close(rl.categorical_mean(tensor([[0.1, 0.2, 0.7]]).log(), 0, 10), tensor([8.0]))
    with pytest.raises(ValueError, match="v_min < v_max"):
        rl.categorical_mean(torch.zeros(3), 1, 1)


@pytest.mark.parametrize(
    ("kappa", "expected"), [(0.0, [0.25 * 3, 0.25 * 0.5]), (1.0, [0.25 * 2.5, 0.25 * 0.125])]
)
def test_quantile_loss_weighs_each_side_by_the_level(kappa, expected):
    loss = rl.quantile_loss(tensor([0.0, 3.5]), tensor([3.0]), kappa=kappa)
    assert_close(loss, tensor(expected).mean())


def test_pinball_loss_is_stationary_at_the_true_quantiles():
    quantiles = tensor([12.5, 37.5, 62.5, 87.5]).mul(2).sub(0.5).requires_grad_()
    rl.quantile_loss(quantiles, torch.arange(200.0), kappa=0).backward()
    assert_close(quantiles.grad, torch.zeros(4))


def test_expectile_loss_weighs_underestimates_by_the_expectile():
    assert_close(rl.expectile_loss(tensor([0.0, 0]), tensor([2.0, -2]), expectile=0.9), tensor([3.6, 0.4]))


def test_greedy_returns_the_best_legal_action_not_its_rank():
    mask = tensor([False, False, True, False, False, True])
    assert rl.greedy(tensor([9.0, math.nan, -3, 9, 9, -1]), mask) == 5


@pytest.mark.parametrize(
    "function",
    [
        rl.clipped_surrogate,
        rl.quantile_loss,
        lambda a, b: rl.kl_surrogate(a, b, coef=1.0),
        lambda a, b: rl.expectile_loss(a, b, expectile=0.5),
        lambda a, b: rl.clipped_value_loss(a, a, b, clip=0.2),
    ],
)
def test_a_column_of_targets_is_never_broadcast(function):
    with pytest.raises(ValueError, match=r"\[2, 1\]"):
        function(tensor([1.0, 2]), tensor([[1.0], [2]]))
