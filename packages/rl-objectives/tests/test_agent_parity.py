"""The multi-agent networks and loss against the installed TorchRL, on the same weights."""

import warnings

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from rl_objectives.losses import MixedQLoss
from rl_objectives.nn import AgentMLP, QMixer, VDNMixer

pytestmark = pytest.mark.parity
N, STATE, BATCH = 3, 5, 24


@pytest.fixture(scope="module")
def torchrl():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import torchrl.modules
        import torchrl.objectives
    return torchrl


@pytest.mark.parametrize("centralized", [True, False])
@pytest.mark.parametrize("shared", [True, False])
def test_agent_mlp(torchrl, shared, centralized):
    theirs = torchrl.modules.MultiAgentMLP(
        4, 2, N, centralized=centralized, share_params=shared, num_cells=[8], activation_class=nn.Tanh
    )
    ours = AgentMLP(4, [8], 2, "tanh", agents=N, shared=shared, centralized=centralized)
    for index in (0, 2):
        weight, bias = (theirs.params[str(index), name].data for name in ("weight", "bias"))
        state = {"weight": weight, "bias": bias} if shared else {"weight": weight.mT, "bias": bias[:, None]}
        ours.mlp.layers[index].load_state_dict(state)
    x = torch.randn(BATCH, N, 4)
    assert_close(ours(x), theirs(x))


def mixers(torchrl, kind):
    if kind == "vdn":
        return VDNMixer(), torchrl.modules.VDNMixer(N, "cpu")
    ours, theirs = QMixer(STATE, N, 8), torchrl.modules.QMixer((STATE,), 8, N, "cpu")
    parts = theirs.hyper_w_1, theirs.hyper_b_1, theirs.hyper_w_final, theirs.V
    for own, other in zip(ours.parameters(), nn.ModuleList(parts).parameters(), strict=True):
        own.data.copy_(other)
    return ours, theirs


@pytest.mark.parametrize("kind", ["vdn", "qmix"])
def test_mixed_q_loss(torchrl, kind):
    network, (mixer, their_mixer) = AgentMLP(4, [8], N, agents=N, shared=False), mixers(torchrl, kind)

    def state():
        return {"observation": torch.randn(BATCH, N, 4), "state": torch.randn(BATCH, STATE)}

    ended = torch.rand(BATCH, 1) < 0.3
    outcome = {"reward": torch.randn(BATCH, 1), "terminated": ended, "done": ended}
    flat = TensorDict(state() | {"action": torch.randint(N, (BATCH, N)), "next": state() | outcome}, [BATCH])
    our_batch, their_batch = flat.clone(), flat.clone()
    for key in ("observation", "action", ("next", "observation")):
        our_batch[key] = {"agents": flat[key]}
    their_batch["agents"] = TensorDict(action=flat["action"], batch_size=[BATCH, N])
    ours = MixedQLoss({"agents": network}, mixer, state="state", gamma=0.9, double=False, error="squared")

    keys = [("agents", name) for name in ("action", "action_value", "chosen_action_value")]
    greedy = torchrl.modules.QValueModule(action_space="categorical", action_value_key=keys[1], out_keys=keys)
    local = TensorDictSequential(TensorDictModule(network, ["observation"], [keys[1]]), greedy)
    mix = TensorDictModule(their_mixer, [keys[2], *["state"] * (kind == "qmix")], ["chosen_action_value"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = torchrl.objectives.QMixerLoss(local, mix, action_space="categorical", delay_value=True)
        theirs.make_value_estimator(torchrl.objectives.ValueEstimators.TD0, gamma=0.9)
        values = ours(our_batch).loss, theirs(their_batch)["loss"]
    assert_close(*values)
    assert_close(*(torch.autograd.grad(value, list(network.parameters())) for value in values))
