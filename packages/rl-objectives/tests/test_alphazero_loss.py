"""The AlphaZero loss against a float64 loop, at batch = time = action size."""

import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from rl_objectives.losses import AlphaZeroLoss
from rl_objectives.nn import Categorical

N = 3


class Actor(nn.Linear):
    distribution = Categorical

    def forward(self, observation):
        return self.distribution(logits=super().forward(observation))


@pytest.fixture
def loss():
    return AlphaZeroLoss(Actor(N, N), nn.Linear(N, 1), value_coef=0.7).double()


@pytest.fixture
def batch():
    legal = (torch.rand(N, N, N) < 0.6) | torch.eye(N, dtype=torch.bool)
    visits = torch.rand(N, N, N).double() * legal
    entries = {
        "observation": torch.randn(N, N, N).double(),
        "action_mask": legal,
        "search_policy": visits / visits.sum(-1, keepdim=True),
        "value_target": torch.randn(N, N).double(),
        "weight": torch.rand(N, N).double(),
        "mask": torch.ones(N, N, dtype=torch.bool).tril(),
    }
    return TensorDict(entries, [N, N])


def looped(loss, batch):
    terms = []
    for step in batch[batch["mask"]].unbind(0):
        logits = nn.Linear.forward(loss.actor, step["observation"])
        legal = [action for action in range(N) if step["action_mask"][action]]
        total = sum(logits[action].exp() for action in legal)
        entropy = -sum(
            step["search_policy"][action] * (logits[action].exp() / total).log() for action in legal
        )
        error = loss.critic(step["observation"])[0] - step["value_target"]
        terms.append(step["weight"] * (entropy + 0.7 * error**2))
    return sum(terms) / len(terms)


@pytest.mark.parametrize("distribution", [Categorical, torch.distributions.Categorical])
def test_value_and_gradients_equal_a_loop_whatever_the_padding_holds(loss, batch, distribution):
    loss.actor.distribution = distribution
    if distribution is not Categorical:
        batch["action_mask"][:] = True
    expected = looped(loss, batch)
    for key in ("observation", "search_policy", "value_target", "weight"):
        batch[key][~batch["mask"]] = math.nan
    output = loss(batch if distribution is Categorical else batch.exclude("action_mask"))
    assert_close(output.loss, expected)
    assert_close(*(torch.autograd.grad(value, list(loss.parameters())) for value in (output.loss, expected)))
    assert all(metric.isfinite() for metric in output.metrics.values())


def test_a_perfect_network_has_the_searchs_entropy_and_no_error(loss, batch):
    batch = batch.select("observation")
    batch["search_policy"] = loss.actor(batch["observation"]).probs
    batch["value_target"] = loss.critic(batch["observation"])
    output = torch.compile(loss, fullgraph=True, backend="eager")(batch)
    assert_close(output.loss, output.metrics["search_entropy"])
    assert not output.priority.any()


def test_a_policy_of_another_shape_is_refused(loss, batch):
    with pytest.raises(ValueError, match=r"search_policy has shape \[3, 3\]"):
        loss(batch.set("search_policy", batch["value_target"]))
