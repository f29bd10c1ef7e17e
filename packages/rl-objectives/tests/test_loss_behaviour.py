"""Worked numbers, foreign modules and mistakes, for single losses."""

import copy
import math

import pytest
import torch
from loss_cases import Actor, N, action_critic, evaluate, make_batch, make_case, state_critic
from tensordict import TensorDict
from torch import distributions, nn, tensor
from torch.testing import assert_close

from rl_objectives import losses
from rl_objectives.functional import gae
from rl_objectives.nn import MLP, Categorical


class Then(nn.Module):
    """A network followed by any function."""

    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function

    def forward(self, *inputs):
        return self.function(self.network(*inputs))


def value_loss(**entries):
    """The critic's term for a critic that outputs its observation, and that term's gradient."""
    critic = nn.Linear(1, 1, bias=False)
    nn.init.ones_(critic.weight)
    batch = TensorDict({key: tensor(value) for key, value in entries.items()}, [len(entries["observation"])])
    loss = losses.A2CLoss(nn.Identity(), critic, value_coef=1.0).critic_loss(batch).loss
    return loss.item(), torch.autograd.grad(loss, critic.weight)[0].item()


def test_columns_of_targets_and_weights_are_not_broadcast():
    assert value_loss(observation=[[1.0], [2.0]], value_target=[[1.0], [2.0]])[0] == 0
    assert value_loss(observation=[[1.0], [2.0]], value_target=[0.0, 2.0], weight=[[1.0], [3.0]])[0] == 0.5


def test_the_diagnostics_of_a_policy_gradient_loss_leave_out_padding():
    nan = math.nan
    entries = {"observation": [[0.0, 0]] * 4, "action": [0, 1, 0, 0], "advantage": [1.0, 1, 1, nan]}
    entries |= {"value": [1.0, 2, 2, nan], "value_target": [1.0, 2, 3, nan], "mask": [True] * 3 + [False]}
    entries["log_prob"] = [math.log(0.5), math.log(0.25), math.log(0.5 / 3), nan]
    batch = TensorDict({key: tensor(value) for key, value in entries.items()}, [4])
    loss = losses.A2CLoss(Then(nn.Identity(), Categorical), nn.Linear(2, 1))
    # The ratios are 1, 2 and 3. The errors 0, 0 and 1 have a variance of 2/9, and the targets one of 2/3.
    assert loss(batch).metrics["effective_sample_size"].item() == pytest.approx(6**2 / 14 / 3)
    assert loss(batch).metrics["explained_variance"].item() == pytest.approx(2 / 3)
    assert "effective_sample_size" not in loss(batch.set("log_prob", torch.zeros(4, 2))).metrics


def test_nan_padding_is_left_out_of_the_mean():
    observation, target = [[1.0], [0.0], [math.nan], [math.nan]], [0.0, math.sqrt(3), math.nan, math.nan]
    result = value_loss(observation=observation, value_target=target, mask=[True, True, False, False])
    assert result == pytest.approx((2.0, 1.0))


def test_the_target_bootstraps_from_the_best_legal_action_unless_terminated():
    following = {
        "observation": tensor([99.0, 99, 5, 99, 99, 10]).expand(3, 6),
        "action_mask": tensor([False, False, True, False, False, True]).expand(3, 6),
        "reward": torch.ones(3),
        "terminated": tensor([False, True, True]),
        "truncated": tensor([True, False, True]),
    }
    batch = TensorDict(
        {"observation": torch.zeros(3, 6), "action": tensor([0, 1, 2]), "next": following}, [3]
    )
    assert_close(losses.DQNLoss(nn.Identity(), gamma=0.9)(batch).priority, tensor([10.0, 1, 1]))


@pytest.mark.parametrize(
    ("name", "targets"), [("dqn", ["network"]), ("td3", ["actor", "critic"]), ("sac", ["critic"])]
)
def test_a_copied_loss_moves_its_own_targets(name, targets):
    original, _ = make_case(name)
    loss, before = copy.deepcopy(original), copy.deepcopy(original.state_dict())
    loss.update_targets(0.1)
    assert_close(original.state_dict(), before)
    for network in targets:
        for key, online in getattr(loss, network).state_dict().items():
            saved = f"target_{network}.module.{key}"
            assert_close(loss.state_dict()[saved], 0.9 * before[saved] + 0.1 * online)


def test_the_kl_penalty_adapts_and_is_saved():
    loss, _ = make_case("ppo-kl")
    for kl, coef in [(0.02, 1.0), (tensor(0.02), 2.0), (0.012, 2.0), (0.001, 1.0)]:
        loss.adapt_kl(kl)
        assert loss.state_dict()["kl_coef"] == coef


def test_ppo_reports_how_far_the_policy_moved():
    loss = losses.PPOLoss(Then(nn.Identity(), Categorical))
    ratio = tensor([1.0, 1.1, 1.25, 0.75])
    entries = {
        "action": torch.zeros(4, dtype=torch.long),
        "log_prob": (0.5 / ratio).log(),
        "advantage": ratio,
    }
    metrics = loss(TensorDict({"observation": torch.zeros(4, 2), **entries}, [4])).metrics
    assert metrics["clip_fraction"] == 0.5
    assert_close((metrics["kl"], metrics["entropy"]), ((ratio - 1 - ratio.log()).mean(), tensor(2.0).log()))


def test_one_legal_action_leaves_the_temperature_alone():
    loss, batch = make_case("discrete-sac")
    batch["action_mask"] = nn.functional.one_hot(batch["action"], N).bool()
    loss.actor_loss(batch).loss.backward()
    assert loss.log_alpha.grad == 0


def test_target_entropy_and_a_fixed_temperature():
    loss, batch = make_case("sac", target_entropy=-7.0)
    output = loss.actor_loss(batch.exclude("weight"))
    output.loss.backward()
    assert_close(loss.log_alpha.grad, output.metrics["entropy"] + 7)
    fixed, _ = make_case("sac", alpha=0.0, learn_alpha=False)
    assert fixed(batch).loss.isfinite()
    assert not fixed.log_alpha.requires_grad


def test_crossq_does_not_depend_on_the_networks_modes_and_restores_them():
    (trained, batch), (evaluated, _) = make_case("crossq"), make_case("crossq")
    assert_close(evaluate(evaluated.eval(), batch)[1], evaluate(trained, batch)[1])
    assert not any(module.training for module in evaluated.modules())


def test_with_advantage_adds_gae_to_a_copy():
    rollout, critic = (
        make_batch("real").exclude("advantage", "value_target", "value"),
        state_critic().double(),
    )
    value, next_value = (critic(steps["observation"])[..., 0] for steps in (rollout, rollout["next"]))
    flags = rollout["next", "terminated"], rollout["next", "truncated"]
    result = losses.with_advantage(rollout, critic, gamma=0.9, lmbda=0.8)
    expected = (*gae(rollout["next", "reward"], value, next_value, *flags, 0.9, 0.8), value)
    assert_close((result["advantage"], result["value_target"], result["value"]), expected)
    assert "advantage" not in rollout


@pytest.mark.parametrize("name", ["ppo", "discrete-sac"])
def test_torchs_categorical_gives_the_same_loss(name):
    loss, batch = make_case(name)
    expected = evaluate(loss, batch)[1]
    loss.actor = Then(loss.actor, lambda ours: distributions.Categorical(logits=ours.logits))
    assert_close(evaluate(loss, batch)[1], expected)


@pytest.mark.parametrize("name", ["reinforce-baseline", "sac"])
def test_torchs_transformed_normal_trains_the_actor(name):
    def squash(ours):
        normal = distributions.Independent(distributions.Normal(ours.loc, ours.scale), 1)
        return distributions.TransformedDistribution(normal, distributions.TanhTransform(cache_size=1))

    loss, batch = make_case(name)
    loss.actor = Then(loss.actor, squash)
    loss(batch).loss.backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in loss.actor.parameters())


@pytest.mark.parametrize("name", ["sac", "crossq", "ppo"])
def test_dict_observations_give_the_same_loss(name):
    def unwrap(module, inputs):
        return (inputs[0]["inner"], *inputs[1:])

    (loss, batch), (wrapped, _) = make_case(name), make_case(name)
    batch["mask"] = torch.rand(N, N) < 0.7
    expected = evaluate(loss, batch)[1]
    for network in wrapped.children():
        network.register_forward_pre_hook(unwrap)
    for key in ("observation", ("next", "observation")):
        batch[key] = {"inner": batch.pop(key)}
    assert_close(evaluate(wrapped, batch)[1], expected)


@pytest.mark.parametrize(
    "name", ["ppo", "dqn", "c51", "qr-dqn", "td3", "sac-hybrid", "discrete-sac", "tqc", "crossq"]
)
def test_mixed_precision_gives_finite_float32_gradients(name):
    loss, batch = make_case(name)
    batch = batch.apply(lambda x: x.float() if x.is_floating_point() else x)
    with torch.autocast("cpu", torch.bfloat16):
        output = loss.float()(batch)
    output.loss.backward()
    assert output.priority.dtype == torch.float32
    assert all(p.grad.isfinite().all() for p in loss.parameters() if p.requires_grad)


def masked_real_batch():
    return make_batch("real").set("mask", torch.ones(N, N, dtype=torch.bool))


@pytest.mark.parametrize(
    ("make_loss", "message"),
    [
        (
            lambda: losses.A2CLoss(Actor("squashed"), MLP(N, [], N)),
            r"critic's output has shape \[3, 3, 3\].*\[3, 3\]",
        ),
        (lambda: losses.SACLoss(Actor("squashed"), action_critic(2)), r"\[3, 3, 3, 2\].*\[ensemble, 3, 3\]"),
        (lambda: losses.C51Loss(MLP(N, [], N)), r"\[3, 3, actions, atoms\]"),
        (lambda: losses.DQNLoss(MLP(N, [], 5)), r"action has shape \[3, 3, 3\]"),
        (
            lambda: losses.SACLoss(Actor("squashed"), action_critic(), keys=losses.Keys(reward="action")),
            "action has",
        ),
        (
            lambda: losses.A2CLoss(Then(nn.Identity(), lambda x: distributions.Normal(x, 1.0))),
            "log_prob has shape",
        ),
        (lambda: losses.REDQLoss(Actor("squashed"), action_critic(), subset=4), "has 3 critics"),
        (lambda: losses.TQCLoss(Actor("squashed"), action_critic(2)), "has 2 quantiles"),
        (lambda: losses.CrossQLoss(Actor("squashed"), Then(nn.BatchNorm1d(N), abs)), "Use BatchRenorm"),
        (lambda: losses.DQNLoss(MLP(N, [], N), gamma=99), "gamma is 99"),
        (lambda: losses.DQNLoss(MLP(N, [], N), reduction="max"), "Unknown reduction"),
    ],
)
def test_mistakes_are_named(make_loss, message):
    with pytest.raises(ValueError, match=message):
        make_loss().double()(masked_real_batch())


def test_a_missing_key_is_named_beside_those_present():
    loss, batch = make_case("ppo")
    with pytest.raises(KeyError, match=r"no 'log_prob'.*'action_log_prob'"):
        loss(batch.rename_key_("log_prob", "action_log_prob"))


def test_a_shared_trunk_runs_once_and_learns_from_both_terms():
    (loss, batch), trunk = make_case("ppo"), MLP(N, [N], activation="tanh").double()
    twice = losses.PPOLoss(nn.Sequential(trunk, loss.actor), nn.Sequential(trunk, loss.critic))
    once = losses.PPOLoss(loss.actor, loss.critic, keys=losses.Keys(observation="features"))
    outputs = once(batch.copy().set("features", trunk(batch["observation"]))), twice(batch)
    assert_close(*(torch.autograd.grad(output.loss, list(trunk.parameters())) for output in outputs))
