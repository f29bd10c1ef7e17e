"""Against numbers worked out by hand. The comparison with TRL is among the tests of rl-trainers."""

import math

import pytest
import torch

from rl_llm import ipo_loss, kto_loss, orpo_loss, simpo_loss, token_divergences

# The chosen reply has two tokens of probability 1/2, and the rejected one a token of 1/4.
MASK = torch.tensor([[[True, True], [True, False]]])
LOG_PROBS = torch.tensor([[[0.5, 0.5], [0.25, math.nan]]]).log()
REFERENCE = torch.full((1, 2, 2), 0.25).log()


def test_ipo_draws_the_margin_for_each_token_to_its_target():
    assert ipo_loss(LOG_PROBS, REFERENCE, MASK, beta=0.25).loss == pytest.approx((math.log(2) - 2) ** 2)


def test_simpo_compares_mean_log_probabilities():
    # 2 x (log 1/2 - log 1/4) = log 4, less a margin of log 2.
    assert simpo_loss(LOG_PROBS, MASK, beta=2, margin=math.log(2)).loss == pytest.approx(-math.log(2 / 3))


def test_orpo_compares_odds_and_survives_a_certain_reply():
    # Odds of 1 against 1/3.
    assert orpo_loss(LOG_PROBS, MASK, beta=0.5).loss == pytest.approx(-0.5 * math.log(3 / 4))
    certain = torch.zeros(1, 2, 2, requires_grad=True)
    orpo_loss(certain, MASK).loss.backward()
    assert certain.grad.isfinite().all()


def test_kto_measures_each_reply_against_the_kl():
    # Log-ratios of log 4 and 0, so both lie log 2 on their right side of the KL.
    output = kto_loss(
        LOG_PROBS[0],
        REFERENCE[0],
        MASK[0],
        torch.tensor([True, False]),
        math.log(2),
        beta=1,
        undesirable_weight=3,
    )
    assert (output.loss, output.metrics["accuracy"]) == (pytest.approx((1 / 3 + 3 / 3) / 2), 1)


@pytest.mark.parametrize(("beta", "expected"), [(0, 0.368064), (1, 0.510826), (0.5, 0.101749)])
def test_divergences_leave_out_the_padding_of_a_wider_output_layer(beta, expected):
    student, teacher = torch.tensor([[0.5, 0.5]]), torch.tensor([[0.9, 0.1, 5.0]])
    found = token_divergences(student, teacher, head=torch.log, teacher_head=torch.log, beta=beta)
    assert found.item() == pytest.approx(expected, abs=1e-6)
