"""Values and gradients against the installed TorchRL, on the same weights and the same batch."""

import copy
import warnings
from dataclasses import replace

import pytest
import torch
from loss_cases import ALPHA, GAMMA, N, make_batch, noise_for
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from rl_objectives import functional, losses
from rl_objectives.nn import MLP, Categorical, Normal, QHead, TanhNormal

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:No target network updater")]


@pytest.fixture(scope="module")
def torchrl():
    """Imported on use, so that collecting the other tests does not need it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import torchrl.modules
        import torchrl.objectives
    return torchrl


def torchrl_batch(action):
    """A flat float32 batch in TorchRL's layout, with its trailing dimensions of 1."""
    batch = make_batch(action, (24,)).exclude("weight", "action_mask", ("next", "action_mask"))
    batch["next", "done"] = batch["next", "terminated"] | batch["next", "truncated"]
    batch = batch.apply(lambda x: x.float() if x.is_floating_point() else x)
    action, log_prob = batch.pop("action"), batch.pop("log_prob")
    batch = batch.apply(lambda x: x.unsqueeze(-1) if x.ndim == 1 else x).rename_key_("value", "state_value")
    return batch.update({"action": action, "action_log_prob": log_prob})


KEYS = losses.Keys(log_prob="action_log_prob", value="state_value")


class Policy(nn.Module):
    """Outputs a distribution's parameters, or the distribution itself if given its class."""

    def __init__(self, net, distribution=None):
        super().__init__()
        self.net, self.distribution = net, distribution

    def forward(self, observation):
        output = self.net(observation)
        parameters = (output,) if output.shape[-1] == N else (output[..., :N], output[..., N:].sigmoid())
        return parameters if self.distribution is None else self.distribution(*parameters)


class OurFixedNoise(TanhNormal):
    def _noise(self, shape):
        return noise_for(self.scale.detach() / 37).expand(*shape, *self.loc.shape)


def actors(torchrl, kind):
    """The same policy for us and for TorchRL. The squashed one draws the same noise in both."""

    class TheirFixedNoise(torchrl.modules.TanhNormal):
        def rsample(self, sample_shape=()):
            return (self.loc + self.scale * noise_for(self.scale.detach() / 37)).tanh()

        def rsample_and_log_prob(self, sample_shape=()):
            action = self.rsample()
            return action, self.log_prob(action)

        sample, sample_and_log_prob = rsample, rsample_and_log_prob

    ours, theirs, keys = {
        "discrete": (Categorical, torch.distributions.Categorical, ["logits"]),
        "normal": (Normal, torchrl.modules.IndependentNormal, ["loc", "scale"]),
        "squashed": (OurFixedNoise, TheirFixedNoise, ["loc", "scale"]),
    }[kind]
    net = MLP(N, [4], N * len(keys), "tanh")
    module = TensorDictModule(Policy(copy.deepcopy(net)), ["observation"], keys)
    actor = torchrl.modules.ProbabilisticActor(module, keys, distribution_class=theirs, return_log_prob=True)
    return Policy(net, ours), actor


def wrap(network, inputs, output):
    return TensorDictModule(copy.deepcopy(network), inputs.split(), [output])


def action_critics(count, outputs=1):
    ours = [MLP(2 * N, [4], outputs, "tanh") for _ in range(count)]
    return ours, [wrap(critic, "observation action", "state_action_value") for critic in ours]


def shift_targets(ours, theirs):
    """Makes the targets differ from the online networks, in the same way for both."""
    tensors = [p for name, p in ours.named_parameters() if name.startswith("target_")]
    for name, params in theirs.named_children():
        if name.startswith("target_"):
            tensors += params.values(include_nested=True, leaves_only=True)
    for tensor in tensors:
        tensor.data.mul_(0.8)
    theirs.make_value_estimator(gamma=GAMMA)


def assert_same(our_loss, our_networks, their_loss, their_params):
    """Compares two losses and their gradients. TorchRL stacks an ensemble's parameters."""
    assert_close(our_loss, their_loss, atol=1e-5, rtol=1e-4)
    members = our_networks if isinstance(our_networks, list) else [our_networks]
    ours = [torch.autograd.grad(our_loss, list(m.parameters()), retain_graph=True) for m in members]
    leaves = [p for p in their_params.values(include_nested=True, leaves_only=True) if p.requires_grad]
    theirs = torch.autograd.grad(their_loss, leaves, retain_graph=True)
    for own, other in zip(zip(*ours, strict=True), theirs, strict=True):
        assert_close(torch.stack(own).view_as(other), other, atol=1e-5, rtol=1e-4)


def test_returns(torchrl):
    theirs = torchrl.objectives.value.functional
    reward, value, next_value, log_ratio = torch.randn(4, 5, 20)
    terminated, truncated = torch.rand(2, 5, 20) < 0.1
    # TorchRL's V-trace takes the next step's value for this step's next value, so they must agree.
    next_value[:, :-1] = torch.where((terminated | truncated)[:, :-1], next_value[:, :-1], value[:, 1:])
    flags = terminated, truncated
    columns = [x.unsqueeze(-1) for x in (value, next_value, reward, terminated | truncated, terminated)]
    log_probs = log_ratio.unsqueeze(-1), torch.zeros(5, 20, 1)
    pairs = [
        (
            functional.td_target(reward, next_value, terminated, gamma=0.9),
            theirs.td0_return_estimate(0.9, *columns[1:3], columns[4]),
        ),
        (functional.td_one(reward, next_value, *flags, 0.9), theirs.td1_return_estimate(0.9, *columns[1:])),
        (
            functional.td_lambda(reward, next_value, *flags, 0.9, 0.8),
            theirs.td_lambda_return_estimate(0.9, 0.8, *columns[1:]),
        ),
        (functional.reward_to_go(reward, *flags, 0.9), theirs.reward2go(*columns[2:4], 0.9)),
        *zip(
            functional.gae(reward, value, next_value, *flags, 0.9, 0.8),
            theirs.generalized_advantage_estimate(0.9, 0.8, *columns),
            strict=True,
        ),
    ]
    for own, other in pairs:
        assert_close(own, other.squeeze(-1))
    advantage, target = functional.vtrace(reward, value, next_value, *flags, log_ratio, 0.9)
    their_advantage, their_target = theirs.vtrace_advantage_estimate(0.9, *log_probs, *columns)
    assert_close(target, their_target.squeeze(-1))
    assert_close(advantage, their_advantage.squeeze(-1))


@pytest.mark.parametrize("kind", ["discrete", "normal"])
@pytest.mark.parametrize("name", ["reinforce", "a2c", "ppo", "ppo-kl"])
def test_on_policy(torchrl, name, kind):
    (actor, their_actor), critic = actors(torchrl, kind), MLP(N, [4], 1, "tanh")
    batch = torchrl_batch("discrete" if kind == "discrete" else "real")
    with torch.no_grad():
        batch["action_log_prob"] = actor(batch["observation"]).log_prob(batch["action"]) + 0.3 * torch.randn(
            24
        )
        batch["advantage"] = batch["value_target"] - critic(batch["observation"])
    networks = their_actor, wrap(critic, "observation", "state_value")
    own, other = (
        {"keys": KEYS, "entropy_coef": 0.1},
        {"loss_critic_type": "l2", "entropy_coeff": 0.1, "critic_coeff": 0.5},
    )
    if name == "reinforce":
        ours = losses.ReinforceLoss(actor, critic, value_coef=1.0)
        theirs = torchrl.objectives.ReinforceLoss(*networks, loss_critic_type="l2")
    elif name == "a2c":
        ours, theirs = losses.A2CLoss(actor, critic, **own), torchrl.objectives.A2CLoss(*networks, **other)
    elif name == "ppo":
        ours = losses.PPOLoss(actor, critic, value_clip=0.2, **own)
        theirs = torchrl.objectives.ClipPPOLoss(*networks, clip_value=0.2, normalize_advantage=True, **other)
    else:
        # The penalties differ on purpose, so this compares the unclipped surrogate.
        ours = losses.PPOLoss(actor, critic, kl_target=0.01, kl_coef=0.0, normalize_advantage=False, **own)
        theirs = torchrl.objectives.PPOLoss(*networks, **other)
    total = ours(batch).loss
    their_total = sum(value for key, value in theirs(batch.clone()).items() if key.startswith("loss_"))
    assert_same(total, actor, their_total, theirs.actor_network_params)
    assert_same(total, critic, their_total, theirs.critic_network_params)


@pytest.mark.parametrize("double", [False, True])
def test_dqn(torchrl, double):
    network, batch = QHead(N, N, [4], dueling=True), torchrl_batch("discrete")
    batch["action"] = nn.functional.one_hot(batch["action"], N)
    ours = losses.DQNLoss(network, gamma=GAMMA, double=double)
    actor = torchrl.modules.QValueActor(
        copy.deepcopy(network), in_keys=["observation"], action_space="one_hot"
    )
    theirs = torchrl.objectives.DQNLoss(
        actor, loss_function="smooth_l1", double_dqn=double, action_space="one_hot"
    )
    shift_targets(ours, theirs)
    assert_same(ours(batch).loss, network, theirs(batch.clone())["loss"], theirs.value_network_params)


def test_c51(torchrl):
    class AtomsFirst(nn.Sequential):
        def forward(self, observation):
            return super().forward(observation).mT

    network, batch = QHead(N, N, [4], atoms=5), torchrl_batch("discrete")
    batch["action"] = nn.functional.one_hot(batch["action"], N)
    ours = losses.C51Loss(network, gamma=GAMMA, v_min=-2, v_max=2)
    actor = torchrl.modules.DistributionalQValueActor(
        AtomsFirst(copy.deepcopy(network)),
        torch.linspace(-2, 2, 5),
        in_keys=["observation"],
        action_space="one_hot",
    )
    theirs = torchrl.objectives.DistributionalDQNLoss(actor, gamma=GAMMA)
    assert_same(ours(batch).loss, network, theirs(batch.clone())["loss"], theirs.value_network_params)


@pytest.mark.parametrize("name", ["ddpg", "td3"])
def test_deterministic(torchrl, name):
    actor, batch = nn.Sequential(MLP(N, [4], N), nn.Tanh()), torchrl_batch("real")
    critics, their_critics = action_critics(1 if name == "ddpg" else 2)
    their_actor = wrap(actor, "observation", "action")
    if name == "ddpg":
        ours = losses.DDPGLoss(actor, critics, gamma=GAMMA)
        theirs = torchrl.objectives.DDPGLoss(their_actor, their_critics[0], delay_actor=True)
        key, params = "loss_value", theirs.value_network_params
    else:
        ours = losses.TD3Loss(actor, critics, gamma=GAMMA)
        theirs = torchrl.objectives.TD3Loss(
            their_actor, their_critics, bounds=(-1.0, 1.0), loss_function="l2"
        )
        key, params = "loss_qvalue", theirs.qvalue_network_params
    shift_targets(ours, theirs)
    torch.manual_seed(1)
    output = theirs(batch.clone())
    torch.manual_seed(1)
    assert_same(len(critics) * ours.critic_loss(batch).loss, critics, output[key], params)
    assert_same(ours.actor_loss(batch).loss, actor, output["loss_actor"], theirs.actor_network_params)


@pytest.mark.parametrize("name", ["SACLoss", "DiscreteSACLoss", "REDQLoss", "CrossQLoss", "TQCLoss"])
def test_soft(torchrl, name):
    discrete = name == "DiscreteSACLoss"
    actor, their_actor = actors(torchrl, "discrete" if discrete else "squashed")
    batch = torchrl_batch("discrete" if discrete else "real")
    critics, their_critics = action_critics(3, 5 if name == "TQCLoss" else 1)
    options = {"num_qvalue_nets": 3, "alpha_init": ALPHA, "target_entropy": -float(N), "loss_function": "l2"}
    if discrete:
        critics = [MLP(N, [4], N, "tanh") for _ in range(3)]
        their_critics = [wrap(critic, "observation", "action_value") for critic in critics]
        options |= {"action_space": "categorical", "num_actions": N, "target_entropy": "auto"}
    if name == "TQCLoss":
        del options["loss_function"]
    ours = getattr(losses, name)(actor, critics, gamma=GAMMA, alpha=ALPHA, target_entropy_ratio=0.98)
    theirs = getattr(torchrl.objectives, name)(their_actor, their_critics, **options)
    if name == "REDQLoss":
        theirs.make_value_estimator(gamma=GAMMA)
    else:
        shift_targets(ours, theirs)
    torch.manual_seed(1)
    output = theirs(batch.clone())
    torch.manual_seed(1)
    critic_term, actor_term = ours.critic_loss(batch).loss, ours.actor_loss(batch).loss
    scale = 1 if name == "REDQLoss" else len(critics)
    assert_same(scale * critic_term, critics, output["loss_qvalue"], theirs.qvalue_network_params)
    temperature = ours.log_alpha * torch.autograd.grad(actor_term, ours.log_alpha, retain_graph=True)[0]
    assert_same(actor_term - temperature, actor, output["loss_actor"], theirs.actor_network_params)
    if name != "REDQLoss":
        assert_close(temperature, output["loss_alpha"])


def test_rnd(torchrl):
    networks, batch = (MLP(N, [4], N), MLP(N, [4], N)), torchrl_batch("real")
    theirs = torchrl.objectives.RNDLoss(*networks, update_fraction=1.0)
    assert_close(losses.RNDLoss(*networks)(batch).loss, theirs(batch)["loss_predictor"])


def test_a_real_torchrl_rollout_gives_the_same_advantage_and_loss(torchrl):
    from torchrl.envs import PendulumEnv

    class Swing(nn.Linear):
        def forward(self, observation):
            return Normal(super().forward(observation[..., None]), torch.ones(1))

    class Parameters(nn.Sequential):
        def forward(self, observation):
            distribution = super().forward(observation)
            return distribution.loc, distribution.scale.expand_as(distribution.loc)

    actor, critic = Swing(1, 1), nn.Sequential(nn.Unflatten(-1, (-1, 1)), nn.Linear(1, 1))
    their_actor = torchrl.modules.ProbabilisticActor(
        TensorDictModule(Parameters(actor), ["th"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=torchrl.modules.IndependentNormal,
        return_log_prob=True,
    )
    with torch.no_grad():
        rollout = PendulumEnv().rollout(20, their_actor)
    keys = replace(KEYS, observation="th", next_observation=("next", "th"), truncated=("next", "done"))
    ours = losses.with_advantage(rollout, critic, gamma=GAMMA, lmbda=0.8, keys=keys)
    their_critic = wrap(critic, "th", "state_value")
    estimator = torchrl.objectives.value.GAE(gamma=GAMMA, lmbda=0.8, value_network=their_critic)
    theirs = estimator(rollout.clone())
    assert_close(ours["advantage"], theirs["advantage"].squeeze(-1))
    loss = losses.PPOLoss(actor, critic, keys=keys)
    assert_close(loss(theirs).loss, loss(ours).loss)
