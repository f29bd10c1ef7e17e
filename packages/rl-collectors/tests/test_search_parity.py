"""The search's scores against the installed TorchRL's, on the same statistics."""

import warnings

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from rl_collectors import EXP3, PUCT, UCB1, Edges, UCB1Tuned

pytestmark = pytest.mark.parity


@pytest.fixture(scope="module")
def scores():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torchrl.modules.mcts import scores
    return scores


@pytest.fixture
def edges():
    visits, mean = torch.randint(1, 2000, (5, 5)).double(), torch.rand(5, 5).double()
    return Edges(visits > 0, mean.flip(0).softmax(-1), visits, visits, mean, mean * (1 - mean) / 2)


def theirs(score, edges):
    node = {
        "visits": edges.visits,
        "total_visits": edges.visits.sum(-1),
        "prior_prob": edges.prior,
        "win_count": edges.mean * edges.visits,
        "sum_squared_rewards": (edges.variance + edges.mean**2) * edges.visits,
    }
    return score(TensorDict(node, [5]))["score"]


def test_puct(scores, edges):
    assert_close(PUCT(5)(edges), theirs(scores.PUCTScore(c=5), edges))


def test_ucb1_tuned(scores, edges):
    assert_close(UCB1Tuned()(edges), theirs(scores.UCB1TunedScore(), edges))


def test_torchrls_ucb_is_puct_with_a_prior_of_one_and_not_ucb1(scores, edges):
    expected = theirs(scores.UCBScore(c=1.5), edges)
    assert_close(PUCT(1.5)(edges._replace(prior=torch.ones_like(edges.prior))), expected)
    assert not torch.allclose(UCB1(1.5)(edges), expected, atol=0.01)


def test_exp3_over_a_sequence_of_rewards(scores):
    score, node = scores.EXP3Score(gamma=0.2), TensorDict(num_actions=torch.tensor(4))
    gain, ones = torch.zeros(1, 4), torch.ones(1, 4)
    for action, reward in zip(torch.randint(4, (50,)).tolist(), torch.rand(50).tolist(), strict=True):
        chances = EXP3(0.2)(Edges(ones.bool(), ones, ones, ones, gain, ones))[0]
        assert_close(chances, score(node)["score"])
        score.update_weights(node, action, reward)
        gain[0, action] += reward / chances[action]
