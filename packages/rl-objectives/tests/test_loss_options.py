"""SAC's value network, XQC's target, and networks that read keys."""

import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

from rl_objectives.losses import PPOLoss, SACLoss, TQCLoss, XQCLoss, with_advantage
from rl_objectives.nn import MLP, Normal


def batch(reward=1.0):
    outcome = {"observation": torch.randn(2, 3), "reward": torch.full((2,), reward)}
    outcome |= {"terminated": torch.tensor([False, True]), "truncated": torch.tensor([False, False])}
    steps = {"observation": torch.randn(2, 3), "action": torch.rand(2, 1) - 0.5, "log_prob": torch.zeros(2)}
    return TensorDict(steps | {"next": outcome}, 2)


class Constant(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = nn.Parameter(torch.tensor(value))

    def forward(self, observation, action=None):
        return self.value.unsqueeze(min(self.value.ndim, 1)).repeat_interleave(
            len(observation), min(self.value.ndim, 1)
        )


class Standard(nn.Module):
    def forward(self, observation):
        return Normal(torch.zeros(len(observation), 1), torch.ones(len(observation), 1))


def test_sac_with_a_value_network_bootstraps_from_its_target():
    loss = SACLoss(
        Standard(), Constant([4.0, 6.0]), value=Constant(10.0), gamma=0.5, alpha=0, learn_alpha=False
    )
    loss.value.value.data.fill_(1.0)
    metrics = loss.critic_loss(batch()).metrics
    # Targets of 1 + 0.5 x 10 and of 1, for critics that say 4 and 6. The value is 1, and should be 4.
    assert (metrics["critic_loss"], metrics["value_loss"]) == ((4 + 0 + 9 + 25) / 4, 9)
    loss.update_targets()
    assert loss.target_value.module.value == 1
    with pytest.raises(ValueError, match="takes no value network"):
        TQCLoss(Standard(), Constant([1.0]), value=Constant(1.0))


def test_xqc_projects_the_distribution_of_the_lower_critic():
    probs = torch.tensor([[0.1, 0.1, 0.8], [0.5, 0.25, 0.25]])
    loss = XQCLoss(Standard(), Constant(probs.log().tolist()), limit=1, gamma=0.5, alpha=0, learn_alpha=False)
    # The atoms -1, 0 and 1 move to 0, 0.5 and 1. After a termination all is at 0.5.
    targets = torch.tensor([[0, 0.625, 0.375], [0, 0.5, 0.5]])
    expected = -(targets @ probs.log().T).mean()
    assert loss.critic_loss(batch(0.5)).loss.item() == pytest.approx(expected.item())
    assert loss.actor_loss(batch()).loss.item() == pytest.approx(0.25)


def test_a_module_that_reads_keys_serves_as_a_critic():
    network, steps = MLP(4, [8], 1), batch()
    keyed = TensorDictModule(network, ["observation", "action"], ["state_action_value"])
    losses = [SACLoss(Standard(), [each], alpha=0, learn_alpha=False) for each in (network, keyed)]
    found = [(torch.manual_seed(0), each(steps).loss.item())[1] for each in losses]
    assert found[0] == found[1]


@pytest.mark.parity
def test_torchrls_actor_and_value_operator_go_straight_into_our_losses():
    from torchrl.modules import ProbabilisticActor, TanhNormal, ValueOperator

    network = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)
    value, q = ValueOperator(MLP(3, [4], 1)), ValueOperator(MLP(4, [4], 1), ["observation", "action"])

    class Plain(nn.Module):
        def forward(self, observation):
            return TanhNormal(*network(observation))

    steps = with_advantage(batch(), value)
    for make, critic in ((PPOLoss, value), (SACLoss, q)):
        losses = make(actor, critic), make(Plain(), critic.module)
        keyed, plain = ((torch.manual_seed(0), each(steps).loss)[1] for each in losses)
        assert math.isfinite(keyed.item())
        assert keyed == plain
        assert all(
            each.any() for each in torch.autograd.grad(keyed, [*actor.parameters(), *critic.parameters()])
        )
