import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_llm import (
    PolicyLoss,
    dpo_loss,
    ilql_loss,
    kl_estimate,
    minor_sft_loss,
    preference_loss,
    sft_loss,
    token_gae,
    value_loss,
)

VARIANTS = ["grpo", "dapo", "cispo", "gspo", "dr-grpo", "rloo"]
MASK = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 0], [1, 0, 0, 1], [0, 0, 1, 0]], dtype=torch.bool)


def scores(count):
    """As many sequences as tokens, so that a wrong broadcast cannot fail on shapes. Padding holds NaN."""
    return [(-torch.rand(4, 4, dtype=torch.float64)).masked_fill(~MASK, torch.nan) for _ in range(count)]


def looped(name, new, old, engine, reference, advantages):
    """Each paper's objective token by token, with a k3 penalty of 0.1 and weights capped at 1.5."""
    low, high = {"dapo": (0.8, 1.28), "gspo": (1 - 3e-4, 1 + 4e-4), "cispo": (0, 5)}.get(name, (0.8, 1.2))
    sums = []
    for row, advantage in enumerate(advantages):
        places, terms = MASK[row].nonzero().flatten().tolist(), []
        for t in places:
            ratio = (new[row, t] - old[row, t]).exp()
            if name == "gspo":
                mean = sum(new[row, u] - old[row, u] for u in places) / len(places)
                ratio = mean.detach().exp() * ratio / ratio.detach()
            gain = min(ratio * advantage, ratio.clamp(low, high) * advantage)
            if name == "cispo":
                gain = ratio.detach().clamp(low, high) * advantage * new[row, t]
            gap = reference[row, t] - new[row, t]
            terms.append(
                -gain * min(math.exp(old[row, t] - engine[row, t]), 1.5) + 0.1 * (gap.exp() - 1 - gap)
            )
        sums.append(sum(terms) / (len(places) if name in ("grpo", "gspo") else 1))
    return sum(sums) / {"dapo": 9, "cispo": 9, "dr-grpo": 4 * 7, "rloo": 4 * 7}.get(name, 4)


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_matches_a_loop_in_loss_and_gradient(name):
    new, old, engine, reference = scores(4)
    new.requires_grad_()
    advantages = torch.tensor([1.0, -2.0, 0.5, -0.3], dtype=torch.float64)
    loss = PolicyLoss.named(name, max_length=7, kl_coef=0.1, max_correction=1.5)
    others = {"old_log_probs": old, "engine_log_probs": engine, "reference_log_probs": reference}
    found, expected = (
        loss(new, advantages, MASK, **others).loss,
        looped(name, new, old, engine, reference, advantages),
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, new), torch.autograd.grad(expected, new))


@given(st.sampled_from(VARIANTS), st.permutations(range(4)), st.integers(0, 4))
def test_micro_batches_in_any_order_add_up_to_the_whole(name, order, cut):
    (new, old), advantages = scores(2), torch.randn(4, dtype=torch.float64)
    loss = PolicyLoss.named(name, max_length=7)
    parts = [
        loss(
            new[rows], advantages[rows], MASK[rows], old_log_probs=old[rows], normalizer=loss.normalizer(MASK)
        )
        for rows in (order[:cut], order[cut:])
    ]
    torch.testing.assert_close(
        parts[0].loss + parts[1].loss, loss(new, advantages, MASK, old_log_probs=old).loss
    )


def test_token_mean_is_over_the_whole_batch_not_over_micro_batches():
    log_probs, mask = torch.tensor([[-4.0, 0, 0], [0, 0, 0]]), torch.tensor([[1, 0, 0], [1, 1, 1]]).bool()
    assert sum(sft_loss(log_probs[[row]], mask[[row]], normalizer=4).loss for row in (0, 1)) == 1


@pytest.mark.parametrize("name", VARIANTS)
def test_one_valid_reward_among_missing_ones_has_no_advantage(name):
    rewards = torch.tensor([[5.0] + [math.nan] * 7])
    assert PolicyLoss.named(name, max_length=1).advantages(rewards).tolist() == [[0.0] * 8]


@pytest.mark.parametrize(("name", "best"), [("grpo", 0.5**0.5), ("dr-grpo", 1.0), ("rloo", 2.0)])
def test_missing_rewards_are_left_out_of_their_group(name, best):
    found = PolicyLoss.named(name, max_length=1).advantages(torch.tensor([[3.0, math.nan, 1.0]]))
    assert found[0].tolist() == pytest.approx([best, 0, -best], abs=1e-5)


def test_nothing_masked_gives_zero_and_a_finite_gradient():
    log_probs, mask = torch.full((2, 3), torch.nan, requires_grad=True), torch.zeros(2, 3, dtype=torch.bool)
    loss = PolicyLoss()(log_probs, torch.ones(2), mask).loss + sft_loss(log_probs, mask).loss
    loss.backward()
    assert loss == 0
    assert not log_probs.grad.any()


def test_kl_estimators():
    policy, reference = torch.tensor([-1.0]), torch.tensor([-3.0])
    found = [kl_estimate(policy, reference, name).item() for name in ("k1", "k2", "k3")]
    assert found == pytest.approx([2, 2, math.exp(-2) + 1])


def test_sft_variants():
    new, reference, mask = (
        torch.tensor([[-1.0, -2, 9]]),
        torch.tensor([[-3.0, -2, 5]]),
        torch.tensor([[1, 1, 0]]),
    )
    penalised = sft_loss(new, mask, reference_log_probs=reference, kl_coef=0.5).loss
    assert penalised == pytest.approx(1.5 + 0.5 * (math.exp(-2) + 1) / 2)
    assert minor_sft_loss(new, reference, mask, beta=0.5).loss == pytest.approx(math.log(1 + math.exp(-1)))


def test_dpo_scores_each_pair_by_its_gain_over_the_reference():
    new = torch.tensor([[[-1.0, -1], [-4, torch.nan]], [[-2, -2], [-1, -1]]])
    output = dpo_loss(new, torch.full((2, 2, 2), -2.0), ~new.isnan(), beta=0.5)
    assert output.loss == pytest.approx((math.log(1 + math.exp(-2)) + math.log(1 + math.exp(1))) / 2)
    assert output.metrics["accuracy"] == 0.5


def test_preference_loss_with_smoothing_and_centring():
    loss = preference_loss(torch.tensor([[2.0, 1.0]]), label_smoothing=0.25, center_coef=0.1).loss
    assert loss == pytest.approx(0.75 * math.log(1 + math.exp(-1)) + 0.25 * math.log(1 + math.e) + 0.9)


def test_token_gae_steps_over_a_tool_reply_and_stops_at_the_sequence_end():
    mask = torch.tensor([[0, 1, 0, 1], [1, 0, 0, 0]]).bool()
    rewards, values = (
        torch.tensor([[9.0, 0, 9, 1], [2, 9, 9, 9]]),
        torch.tensor([[9.0, 0.2, 9, 0.6], [5, 9, 9, 9]]),
    )
    advantage, target = token_gae(rewards, values, mask, gamma=0.5, lmbda=0.5)
    torch.testing.assert_close(advantage, torch.tensor([[0, 0.1 + 0.25 * 0.4, 0, 0.4], [-3, 0, 0, 0]]))
    torch.testing.assert_close(target, torch.tensor([[0, 0.4, 0, 1], [2, 0, 0, 0]]))


def test_a_value_that_moved_past_the_clip_gets_no_gradient():
    values, mask = torch.tensor([[0.1, 0.9]], requires_grad=True), torch.ones(1, 2, dtype=torch.bool)
    value_loss(values, torch.zeros(1, 2), torch.ones(1, 2), mask, clip=0.2).loss.backward()
    assert values.grad[0, 0] < 0
    assert values.grad[0, 1] == 0


def test_ilql_terms():
    q, target = torch.tensor([[[1.0, 9, 2]], [[0, 9, 1]]]), torch.tensor([[[3.0, 9, 0]], [[2, 9, 5]]])
    values, rewards, mask = (
        torch.tensor([[1.0, 9, 4]]),
        torch.tensor([[0.0, 9, 1]]),
        torch.tensor([[1, 0, 1]]),
    )
    output = ilql_loss(q, target, -q, values, rewards, mask.bool(), gamma=0.5, expectile=0.75, cql_coef=0.1)
    # The backups are 0.5 x 4 and 1; the smaller targets are 2 and 0.
    expected = {"q_loss": (1 + 4 + 1 + 0) / 2, "value_loss": (0.75 * 1 + 0.25 * 16) / 2, "cql_loss": 4 / 2}
    assert output.metrics == pytest.approx(expected)
    assert output.loss == pytest.approx(3 + 2.375 + 0.2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PolicyLoss.named("grop"), "Unknown variant 'grop'"),
        (lambda: PolicyLoss.named("dr-grpo"), "needs max_length"),
        (lambda: PolicyLoss(kl_coef=1)(MASK.float(), torch.ones(4), MASK), "no reference_log_probs"),
        (lambda: PolicyLoss()(MASK.float(), torch.ones(4, 1), MASK), "advantages"),
        (lambda: preference_loss(torch.ones(4)), r"needs \[pair, 2\]"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("normalizer", [None, 0, torch.tensor(0)])
def test_value_losses_of_a_batch_without_tokens_are_zero(normalizer):
    ones, mask = torch.ones(1, 2), torch.zeros(1, 2, dtype=torch.bool)
    assert value_loss(ones, ones, ones, mask, normalizer=normalizer).loss == 0
    assert ilql_loss(*[ones[None]] * 3, ones, ones, mask, normalizer=normalizer).loss == 0
