"""DreamerV3's pieces against the installed TorchRL."""

import warnings

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from world_parts import LATENT, Actor, N, world_model

from rl_objectives.functional import balanced_kl, symexp, symlog, uniform_mix
from rl_objectives.losses import DreamerLoss
from rl_objectives.nn import TwoHot, TwoHotHead

pytestmark = pytest.mark.parity


@pytest.fixture(scope="module")
def torchrl():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import torchrl.modules.functional
        import torchrl.modules.value_norm
        import torchrl.objectives.dreamer_v3
    return torchrl


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_same(ours, theirs, inputs, **tolerance):
    assert_close(ours, theirs, **tolerance)
    gradients = (
        torch.autograd.grad(each.sum(), inputs, retain_graph=True, materialize_grads=True)
        for each in (ours, theirs)
    )
    assert_close(*gradients, **tolerance)


def test_symlog(torchrl):
    x = (5 * torch.randn(50)).requires_grad_()
    assert_same(symlog(x), torchrl.modules.functional.symlog(x), [x])
    assert_same(symexp(x), torchrl.modules.functional.symexp(x), [x])


@pytest.mark.parametrize("bins", [40, 255])
def test_two_hot(torchrl, bins):
    theirs, support = torchrl.modules.SymExpTwoHot(bins), TwoHotHead(1, bins).support
    assert_close(support, theirs.bins, rtol=1e-5, atol=1e-5)
    logits, values = torch.randn(30, bins).double().requires_grad_(), symexp(9 * torch.randn(30)).double()
    ours = TwoHot(logits, theirs.bins.double())
    assert_same(-ours.log_prob(values), theirs.loss(logits, values), [logits])
    assert_same(ours.mean, theirs.decode(logits), [logits])


def test_balanced_kl(torchrl):
    logits = [(0.6 * torch.randn(6, 5, 4, 8)).requires_grad_() for _ in range(2)]
    theirs = torchrl.objectives.dreamer_v3.categorical_kl_terms(*logits)
    for own, other in zip(balanced_kl(*map(uniform_mix, logits)), theirs, strict=True):
        assert (own == 1).any()
        assert_same(own.mean(), other, logits)


def test_critic_loss_and_return_scale(torchrl):
    critic = TwoHotHead(LATENT).double()
    critic.support = torchrl.modules.SymExpTwoHot().bins.double()
    nn.init.normal_(critic.linear.weight[110:140])
    # With lambda 0 the returns are one-step targets, which TorchRL's critic loss is given.
    ours = DreamerLoss(Actor(LATENT, N), critic, gamma=0.9, lmbda=0.0, slow_coef=0.0, scale_rate=0.3).double()
    batch = world_model().imagine(torch.randn(N, LATENT).double(), ours.actor, N)
    batch["next", "terminated"].zero_()
    returns = (batch["next", "reward"] + 0.9 * critic(batch["next", "observation"]).mean).detach()[..., None]
    output = ours(batch)

    module = TensorDictModule(critic.linear, ["observation"], ["state_value_logits"])
    theirs = torchrl.objectives.dreamer_v3.DreamerV3ValueLoss(module, "two_hot", gamma=0.9)
    given = TensorDict(observation=batch["observation"], lambda_target=returns, batch_size=[N, N])
    expected = theirs(given)[0]["loss_value"]
    assert_close(output.metrics["critic_loss"], expected.detach())
    assert_close(*(torch.autograd.grad(each, critic.linear.weight) for each in (output.loss, expected)))

    scale = torchrl.modules.value_norm.PercentileValueNorm(rate=0.3)
    scale.update(returns)
    assert scale.scale() > 1
    assert_close(output.metrics["return_scale"].float(), scale.scale()[0])
