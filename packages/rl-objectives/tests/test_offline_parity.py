"""The offline and imitation losses against the installed TorchRL, on the same weights and the same batch."""

import copy

import pytest
import torch
from loss_cases import ALPHA, GAMMA, N
from test_torchrl_parity import action_critics, actors, assert_same, shift_targets, torchrl_batch, wrap
from test_torchrl_parity import torchrl as torchrl
from torch import nn

from rl_objectives import losses
from rl_objectives.nn import MLP, QHead

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:No target network updater")]


def test_cloning(torchrl):
    actor, batch = MLP(N, [4], N), torchrl_batch("real")
    theirs = torchrl.objectives.BCLoss(wrap(actor, "observation", "action"), loss_function="l2")
    ours = losses.BCLoss(actor)(batch).loss
    assert_same(ours, actor, theirs(batch.clone())["loss_bc"], theirs.actor_network_params)
    theirs = torchrl.objectives.DTLoss(wrap(actor, "observation", "action"))
    assert_same(ours, actor, theirs(batch.clone())["loss"], theirs.actor_network_params)


def test_online_decision_transformer(torchrl):
    (actor, their_actor), batch = actors(torchrl, "normal"), torchrl_batch("real")
    theirs = torchrl.objectives.OnlineDTLoss(their_actor, alpha_init=ALPHA, target_entropy=-float(N))
    torch.manual_seed(1)
    output = theirs(batch.clone())
    torch.manual_seed(1)
    ours = losses.OnlineDTLoss(actor, alpha=ALPHA, learn_alpha=False)(batch).loss
    assert_same(
        ours, actor, output["loss_log_likelihood"] + output["loss_entropy"], theirs.actor_network_params
    )


def test_gail(torchrl):
    network, batch = MLP(2 * N, [4], 1, "tanh"), torchrl_batch("real")
    batch["expert"] = torchrl_batch("real").select("observation", "action")

    class Probability(nn.Sequential):
        def forward(self, observation, action):
            return self[0](observation, action).sigmoid()

    theirs = torchrl.objectives.GAILLoss(wrap(Probability(network), "observation action", "d_logits"))
    renamed = (
        batch["expert"].clone().update({f"collector_{key}": batch[key] for key in ("observation", "action")})
    )
    ours = losses.GAILLoss(network)(batch).loss
    assert_same(ours, network, theirs(renamed)["loss"], theirs.discriminator_network_params)


def test_td3_bc(torchrl):
    actor, batch = nn.Sequential(MLP(N, [4], N), nn.Tanh()), torchrl_batch("real")
    critics, their_critics = action_critics(2)
    ours = losses.TD3BCLoss(actor, critics, gamma=GAMMA)
    theirs = torchrl.objectives.TD3BCLoss(
        wrap(actor, "observation", "action"), their_critics, bounds=(-1.0, 1.0), loss_function="l2"
    )
    shift_targets(ours, theirs)
    torch.manual_seed(1)
    output = theirs(batch.clone())
    torch.manual_seed(1)
    assert_same(
        2 * ours.critic_loss(batch).loss, critics, output["loss_qvalue"], theirs.qvalue_network_params
    )
    assert_same(ours.actor_loss(batch).loss, actor, output["loss_actor"], theirs.actor_network_params)


@pytest.mark.parametrize("name", ["IQLLoss", "DiscreteIQLLoss"])
def test_iql(torchrl, name):
    discrete, value = name == "DiscreteIQLLoss", MLP(N, [4], 1, "tanh")
    actor, their_actor = actors(torchrl, "discrete" if discrete else "normal")
    batch = torchrl_batch("discrete" if discrete else "real")
    critics, their_critics = action_critics(2)
    options = {"loss_function": "l2", "temperature": 3.0, "expectile": 0.7}
    if discrete:
        critics = [MLP(N, [4], N, "tanh") for _ in range(2)]
        their_critics = [wrap(critic, "observation", "state_action_value") for critic in critics]
        options["action_space"] = "categorical"
    ours = getattr(losses, name)(actor, critics, value, gamma=GAMMA)
    their_value = wrap(value, "observation", "state_value")
    theirs = getattr(torchrl.objectives, name)(their_actor, their_critics, their_value, **options)
    shift_targets(ours, theirs)
    output, critic_term = theirs(batch.clone()), ours.critic_loss(batch).loss
    their_term = output["loss_qvalue"] / 2 + output["loss_value"]
    assert_same(critic_term, critics, their_term, theirs.qvalue_network_params)
    assert_same(critic_term, value, their_term, theirs.value_network_params)
    assert_same(ours.actor_loss(batch).loss, actor, output["loss_actor"], theirs.actor_network_params)


def test_discrete_cql(torchrl):
    network, batch = QHead(N, N, [4]), torchrl_batch("discrete")
    batch["action"] = nn.functional.one_hot(batch["action"], N)
    ours = losses.DiscreteCQLLoss(network, gamma=GAMMA, double=False, error="squared")
    actor = torchrl.modules.QValueActor(
        copy.deepcopy(network), in_keys=["observation"], action_space="one_hot"
    )
    theirs = torchrl.objectives.DiscreteCQLLoss(actor, action_space="one_hot")
    # TorchRL bootstraps from its online network here, so the targets are left equal to it.
    theirs.make_value_estimator(gamma=GAMMA)
    output = theirs(batch.clone())
    assert_same(
        ours(batch).loss, network, 2 * output["loss_qvalue"] + output["loss_cql"], theirs.value_network_params
    )


def test_cql(torchrl):
    """With one sample of each kind, both draw the uniform actions in the same order."""
    (actor, their_actor), batch = actors(torchrl, "squashed"), torchrl_batch("real")
    ended = batch["next", "terminated"]
    batch["next", "observation"] = batch["observation"].where(ended, batch["next", "observation"])
    critics, their_critics = action_critics(2)
    ours = losses.CQLLoss(actor, critics, gamma=GAMMA, alpha=ALPHA, learn_alpha=False, samples=1)
    theirs = torchrl.objectives.CQLLoss(
        their_actor, their_critics, loss_function="l2", alpha_init=ALPHA, target_entropy=-1.0, num_random=1
    )
    shift_targets(ours, theirs)
    torch.manual_seed(1)
    output = theirs(batch.clone())
    torch.manual_seed(1)
    their_term = output["loss_qvalue"] + output["loss_cql"]
    assert_same(2 * ours.critic_loss(batch).loss, critics, their_term, theirs.qvalue_network_params)
    assert_same(ours.actor_loss(batch).loss, actor, output["loss_actor"], theirs.actor_network_params)
