"""Networks for groups of agents, the mixers and their loss, against float64 loops."""

import itertools
import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from rl_objectives.losses import MixedQLoss
from rl_objectives.nn import MLP, AgentMLP, AgentNetwork, ConvNet, QMixer, VDNMixer

N, GAMMA = 3, 0.9
GROUPS = {"hunter": (N, N), "prey": (1, 2)}  # agents and actions
MODES = list(itertools.product([True, False], repeat=2))


@pytest.mark.parametrize(("shared", "centralized"), MODES)
def test_each_agent_gets_its_own_weights_and_inputs(shared, centralized):
    network = AgentMLP(N, [N], N, "tanh", agents=N, shared=shared, centralized=centralized).double()
    x = torch.randn(N, N, N, N, dtype=torch.float64)
    output, (first, _, last) = network(x), network.mlp.layers
    for row, time, agent in itertools.product(range(N), repeat=3):

        def linear(layer, value, agent=agent):
            return layer(value) if shared else value @ layer.weight[agent] + layer.bias[agent, 0]

        seen = x[row, time].flatten() if centralized else x[row, time, agent]
        assert_close(output[row, time, agent], linear(last, linear(first, seen).tanh()))


@pytest.mark.parametrize(("shared", "centralized"), MODES)
def test_any_network_serves_agents_with_images_joined_by_channel(shared, centralized):
    shape = (2 * N if centralized else 2, 5, 5)
    networks = [ConvNet(shape, channels=[2], kernels=[3], strides=[1], out_features=4) for _ in range(N)]
    network = AgentNetwork(networks[0] if shared else networks, N, centralized=centralized, input_dims=3)
    x = torch.rand(N, N, 2, 5, 5)
    output = network(x)
    for agent in range(N):
        seen = torch.cat(x.unbind(1), 1) if centralized else x[:, agent]
        assert_close(output[:, agent], networks[0 if shared else agent](seen))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: AgentMLP(2, [], 1, agents=3)(torch.ones(3, 4, 2)), "must hold the 3 agents"),
        (lambda: AgentNetwork(nn.Identity(), 3)(torch.ones(3)), "must hold the 3 agents"),
        (lambda: AgentNetwork([nn.Identity()] * 2, 3), "2 networks for 3 agents"),
        (lambda: QMixer(2, 3)(torch.ones(3, 3, 1), torch.ones(3, 2)), "must hold the 3 agents"),
        (lambda: QMixer(2, 3)(torch.ones(3, 3), torch.ones(2)), "a mixer takes"),
    ],
)
def test_wrong_shapes_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def mixed(mixer, values, state):
    if isinstance(mixer, VDNMixer):
        return sum(values)
    first, bias, last = mixer.first_weight(state).view(len(values), -1), mixer.first_bias(state), 0
    for unit, weight in enumerate(mixer.last_weight(state)):
        total = bias[unit] + sum(value * abs(first[agent, unit]) for agent, value in enumerate(values))
        last = last + abs(weight) * (total if total > 0 else total.exp() - 1)
    return last + mixer.last_bias(state)[0]


def test_the_mixed_value_rises_with_every_agents():
    values = torch.randn(100, N, requires_grad=True)
    QMixer(4, N, hidden=[8])(values, 5 * torch.randn(100, 4)).sum().backward()
    assert (values.grad > 0).all()


def team_batch():
    def grouped(make):
        return {group: make(agents, actions) for group, (agents, actions) in GROUPS.items()}

    def state():
        legal = grouped(lambda agents, actions: torch.rand(N, N, agents, actions) < 0.5)
        for mask in legal.values():
            mask[..., -1] = True
        return {
            "observation": grouped(lambda agents, _: torch.randn(N, N, agents, N).double()),
            "present": grouped(lambda agents, _: torch.rand(N, N, agents) < 0.7),
            "action_mask": legal,
            "global_state": torch.randn(N, N, 4 * N).double(),
        }

    outcome = {"reward": torch.randn(N, N).double(), "terminated": torch.rand(N, N) < 0.3}
    action = grouped(lambda agents, actions: torch.randint(actions, (N, N, agents)))
    extra = {"action": action, "weight": torch.rand(N, N).double(), "mask": torch.rand(N, N) < 0.8}
    return TensorDict(state() | extra | {"next": state() | outcome}, [N, N])


def team_loss(mixer, **options):
    networks = {group: MLP(N, [N], actions) for group, (_, actions) in GROUPS.items()}
    mixer = QMixer(4 * N, 4, N) if mixer == "qmix" else VDNMixer()
    loss = MixedQLoss(networks, mixer, gamma=GAMMA, error="squared", **options).double()
    with torch.no_grad():
        for parameter in loss.parameters():
            parameter.normal_()
    return loss


def reference(loss, batch):
    agents = [(i, group, row) for i, (group, (size, _)) in enumerate(GROUPS.items()) for row in range(size)]

    def values(networks, step):
        return [networks[i](step["observation", group][row]) for i, group, row in agents]

    def team_value(mixer, outputs, actions, step):
        here = [bool(step["present", group][row]) for _, group, row in agents]
        own = [
            output[action] if on else 0.0 for output, action, on in zip(outputs, actions, here, strict=True)
        ]
        seen = [step["observation", g][row] * on for (_, g, row), on in zip(agents, here, strict=True)]
        return mixed(mixer, own, step["global_state"] if loss._state_key else torch.cat(seen))

    total = 0
    for step in batch[batch["mask"]]:
        after, taken = step["next"], [step["action", group][row] for _, group, row in agents]
        scores = values(loss.target_network.module, after)
        judges = values(loss.network, after) if loss.double_q else scores
        best = [
            max(after["action_mask", group][row].nonzero()[:, 0], key=judge.__getitem__)
            for (_, group, row), judge in zip(agents, judges, strict=True)
        ]
        following = 0 if after["terminated"] else team_value(loss.target_mixer.module, scores, best, after)
        value = team_value(loss.mixer, values(loss.network, step), taken, step)
        total = total + step["weight"] * (value - after["reward"] - GAMMA * following) ** 2
    return total / batch["mask"].sum()


def with_gradients(value, loss):
    return value, torch.autograd.grad(value, [p for p in loss.parameters() if p.requires_grad])


@pytest.mark.parametrize("double", [True, False])
@pytest.mark.parametrize(("mixer", "state"), [("vdn", None), ("qmix", None), ("qmix", "global_state")])
def test_the_loss_and_its_gradients_match_a_loop_whatever_absent_agents_hold(mixer, state, double):
    loss, batch = team_loss(mixer, state=state, double=double), team_batch()
    expected = with_gradients(reference(loss, batch), loss)
    for step, group in itertools.product((batch, batch["next"]), GROUPS):
        step["observation", group][~step["present", group] | ~batch["mask"][..., None]] = math.nan
        step["global_state"][~batch["mask"]] = math.nan
        batch["action", group][~batch["present", group]] = -7
    assert_close(with_gradients(loss(batch).loss, loss), expected)


def test_one_hot_actions_and_a_batch_without_presence_are_taken():
    loss, batch = team_loss("qmix"), team_batch()
    for step in (batch, batch["next"]):
        step["present"].fill_("hunter", True).fill_("prey", True)
    expected = loss(batch).loss
    for group, (_, actions) in GROUPS.items():
        batch["action", group] = nn.functional.one_hot(batch["action", group], actions)
    assert_close(loss(batch.exclude("present", ("next", "present"))).loss, expected)


def test_the_mixer_has_a_target_that_follows():
    loss, state = team_loss("qmix"), torch.ones(4 * N).double()
    values = torch.ones(4).double()
    assert loss.target_mixer(values, state) != loss.mixer(values, state)
    loss.update_targets()
    assert loss.target_mixer(values, state) == loss.mixer(values, state)


def test_the_loss_compiles_whole():
    loss, batch = team_loss("qmix", state="global_state"), team_batch()
    compiled = torch.compile(lambda batch: loss(batch).loss, fullgraph=True, backend="eager")
    assert_close(compiled(batch), loss(batch).loss)


def test_a_network_without_a_dimension_for_agents_is_refused():
    loss = MixedQLoss({"prey": nn.Flatten(2)}, VDNMixer())
    with pytest.raises(ValueError, match=r"'prey' gives \[3, 3, 3\], but needs \[3, 3, agents, actions\]"):
        loss(team_batch())
