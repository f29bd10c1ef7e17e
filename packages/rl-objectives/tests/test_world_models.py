"""The world model's networks and Dreamer's losses, against float64 loops."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from world_parts import LATENT, Actor, N, slices, two_hot_head, world_model

from rl_objectives.functional import balanced_kl, symexp, symlog, uniform_mix
from rl_objectives.losses import DreamerLoss, WorldModelLoss
from rl_objectives.nn import RSSM, ConvDecoder, GumbelSoftmax, TwoHot, TwoHotHead


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def cross_entropy(prediction, value):
    support, value = prediction.support.tolist(), float(value)
    weights = [np.interp(value, support, row) for row in np.eye(len(support))]
    return -(torch.tensor(weights) * prediction.logits.log_softmax(-1)).sum()


def expectation(prediction):
    return float(prediction.logits.detach().softmax(-1) @ prediction.support)


def assert_same_gradients(ours, reference, module):
    assert_close(ours, reference)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    assert_close(torch.autograd.grad(ours, parameters), torch.autograd.grad(reference, parameters))


def test_symlog_has_the_known_values_a_slope_of_one_at_zero_and_an_inverse():
    x = torch.tensor([1 - math.e**3, -0.0, 0.0, math.e - 1], dtype=torch.float64, requires_grad=True)
    assert symlog(x).tolist() == pytest.approx([-3, 0, 0, 1])
    assert torch.autograd.grad(symlog(x).sum(), x)[0].tolist() == pytest.approx(
        [math.e**-3, 1, 1, 1 / math.e]
    )
    assert_close(symexp(symlog(x)), x)


def test_uniform_mix_leaves_every_class_its_share():
    assert uniform_mix(torch.tensor([1e4, 0.0]), 0.1).tolist() == pytest.approx([0.95, 0.05])


def test_free_nats_apply_to_the_sum_over_groups():
    posterior, prior = torch.tensor([0.9, 0.1]).expand(3, 2), torch.full((3, 2), 0.5)
    each = 0.9 * math.log(1.8) + 0.1 * math.log(0.2)
    assert balanced_kl(posterior, prior) == pytest.approx((3 * each, 3 * each))
    assert balanced_kl(posterior[:2], prior[:2]) == (1, 1)


@pytest.mark.parametrize("bins", [8, 255])
def test_a_new_head_predicts_exactly_zero(bins):
    assert TwoHotHead(3, bins)(torch.randn(5, 3)).mean.tolist() == [0] * 5


@pytest.mark.parametrize("bins", [6, 7])
def test_two_hot_scores_and_mean(bins):
    support = TwoHotHead(1, bins, 3.0).double().support
    assert_close(symlog(support), torch.linspace(-3, 3, bins).double(), atol=1e-6, rtol=0)
    values = torch.tensor([-1e9, support[0], -1.5, 0.0, support[4], 17.0, 1e9]).double()
    logits = torch.randn(len(values), bins).double()
    rows = [TwoHot(row, support) for row in logits]
    assert_close(-TwoHot(logits, support).log_prob(values), torch.stack([*map(cross_entropy, rows, values)]))
    assert TwoHot(logits, support).mean.tolist() == pytest.approx([*map(expectation, rows)])
    with pytest.raises(ValueError, match=r"value has shape \[7, 1\]"):
        TwoHot(logits, support).log_prob(values[:, None])


def test_the_best_fit_to_a_rare_large_reward_has_its_true_mean():
    support, logits = TwoHotHead(1).support, torch.zeros(255, requires_grad=True)
    TwoHot(logits.expand(4, -1), support).log_prob(torch.tensor([0, 0, 0, 1000.0])).mean().backward()
    best = (logits.grad + 1 / 255).where(logits.grad > 0, 0).log()
    assert TwoHot(best, support).mean.item() == pytest.approx(250, rel=1e-4)


def test_latents_are_drawn_with_their_probabilities():
    rssm, probs = RSSM(1, 1, 1, 2, 3), torch.tensor([[0.7, 0.2, 0.1], [0.0, 0.4, 0.6]])
    codes = rssm.latent(torch.zeros(20_000, 1), probs.expand(20_000, -1, -1))[:, 1:]
    assert_close(codes.mean(0), probs.flatten(), atol=0.015, rtol=0)
    assert rssm.latent(torch.zeros(1), probs, sample=False).tolist() == [0, 1, 0, 0, 0, 0, 1]


def test_world_model_loss_equals_a_loop():
    model, batch = world_model(), slices()
    options = {"reconstruction_coef": 2.0, "dynamics_coef": 0.5, "representation_coef": 0.3, "free_nats": 0.6}
    torch.manual_seed(1)
    output = WorldModelLoss(model, **options)(batch)
    torch.manual_seed(1)
    draws = [torch.rand(N, N, dtype=torch.float64) for _ in range(N + 1)]
    rssm, divergences = model.rssm, []

    def see(memory, observation, draw):
        posterior, prior = (
            0.99 * logits.view(N, N).softmax(-1) + 0.01 / N
            for logits in (
                rssm.posterior_logits(memory, model.encoder(observation)),
                rssm.prior_logits(memory),
            )
        )
        codes = [
            torch.eye(N)[int((p.cumsum(0) < u).sum())] + p - p.detach()
            for p, u in zip(posterior, draw, strict=True)
        ]
        latent = torch.cat([memory, *codes])
        dynamics = (posterior.detach() * (posterior.detach() / prior).log()).sum()
        representation = (posterior * (posterior / prior.detach()).log()).sum()
        divergences.append(dynamics.item())
        return latent, 2 * model.decoder(latent, observation) + 0.5 * max(dynamics, 0.6) + 0.3 * max(
            representation, 0.6
        )

    losses = []
    for row, length in enumerate([4, 2, 3, 1]):
        latent, first = see(torch.zeros(N).double(), batch["observation"][row, 0], draws[0][row])
        for time in range(length):
            step = batch[row, time]
            assert_close(output.latent[row, time], latent.detach())
            inputs = rssm.inputs(latent[N:], step["action"].clamp(-1, 1) * math.sqrt(N))
            reset, candidate, update = rssm.gates(torch.cat((latent[:N], inputs))).split(N)
            update = (update - 1).sigmoid()
            memory = update * (reset.sigmoid() * candidate).tanh() + (1 - update) * latent[:N]
            latent, loss = see(memory, step["next", "observation"], draws[time + 1][row])
            ends = model.termination(latent)[0].sigmoid()
            loss = loss - (ends if step["next", "terminated"] else 1 - ends).log()
            loss = loss + cross_entropy(model.reward(latent), step["next", "reward"])
            losses.append(step["weight"] * (loss if time else loss + first))
    assert min(divergences) < 0.6 < max(divergences)
    assert_same_gradients(output.loss, sum(losses) / len(losses), model)


def dreamed():
    loss = DreamerLoss(
        Actor(LATENT, N), two_hot_head(), gamma=0.9, lmbda=0.7, entropy_coef=0.1, scale_rate=0.5
    )
    nn.init.normal_(loss.double().target_critic.module.linear.weight)
    batch = world_model().imagine(torch.randn(N, LATENT).double(), loss.actor, N)
    batch["next", "reward"] *= 10
    return loss, batch


def test_dreamer_loss_equals_a_loop():
    loss, batch = dreamed()
    loss.percentiles += torch.tensor([-1.0, 2.0])
    output, rows = loss(batch), []
    for trajectory in batch:
        target, returns = expectation(loss.critic(trajectory["next", "observation"][-1])), []
        for outcome in reversed(trajectory["next"].unbind(0)):
            later = 0.3 * expectation(loss.critic(outcome["observation"])) + 0.7 * target
            target = float(outcome["reward"] + 0.9 * (1 - outcome["terminated"]) * later)
            returns.insert(0, target)
        rows.append(returns)
    low, high = (np.percentile(rows, [5, 95]) + np.array([-1, 2])) / 2
    assert loss.percentiles.tolist() == pytest.approx([low, high])
    assert high - low > 1
    total = 0.0
    for trajectory, returns in zip(batch, rows, strict=True):
        reached = 1.0
        for step, target in zip(trajectory, returns, strict=True):
            value, policy = loss.critic(step["observation"]), loss.actor(step["observation"])
            normal = torch.distributions.Normal(policy.loc, policy.scale)
            advantage = (target - expectation(value)) / (high - low)
            actor = -normal.log_prob(step["action"]).sum() * advantage - 0.1 * normal.entropy().sum()
            slow = expectation(loss.target_critic(step["observation"]))
            total = total + reached * (actor + cross_entropy(value, target) + cross_entropy(value, slow))
            reached *= 0.9 * (1 - float(step["next", "terminated"]))
    assert_same_gradients(output.loss, total / N**2, loss)


def test_small_returns_are_not_scaled_up_and_eval_mode_moves_nothing():
    loss, batch = dreamed()
    assert loss.eval()(batch).metrics["return_scale"] == 1
    assert loss.percentiles.tolist() == [0, 0]


@pytest.mark.parametrize("kind", ["model", "behaviour"])
def test_padding_may_hold_nan_and_an_empty_batch_gives_zero(kind):
    loss, batch = (WorldModelLoss(world_model()), slices()) if kind == "model" else dreamed()
    batch["mask"], results = slices()["mask"], []
    spoiled = batch.clone()
    for value in spoiled.values(True, True):
        if value.is_floating_point():
            value[3, 1:] = torch.nan
    for each in (batch, spoiled):
        torch.manual_seed(1)
        results.append(loss.eval()(each).loss)
    assert_same_gradients(*results, loss)
    assert loss.train()(spoiled.set("mask", torch.zeros(N, N, dtype=torch.bool))).loss == 0
    assert all(buffer.isfinite().all() for buffer in loss.buffers())
    with pytest.raises(ValueError, match=r"needs \[batch, time\]"):
        loss(batch.reshape(-1))


def test_both_losses_compile_whole():
    for loss, batch in ((WorldModelLoss(world_model()), slices()[:, :1]), dreamed()):
        results = []
        for function in (loss.eval(), torch.compile(loss, fullgraph=True, backend="eager")):
            torch.manual_seed(1)
            results.append(function(batch).loss)
        assert_close(*results)


def test_imagination_follows_the_model_and_keeps_to_legal_actions():
    model, legal = world_model(), torch.tensor([False, True, False, True]).expand(50, N)
    starts = torch.randn(50, LATENT).double()
    batch = model.imagine(starts, lambda latent: GumbelSoftmax(latent[:, :N]), 3, lambda latent: legal)
    before, after = batch["observation"], batch["next", "observation"]
    assert batch["action"].any(0).any(0).tolist() == [False, True, False, True]
    assert_close(before, torch.cat((starts[:, None], after[:, :-1]), 1))
    assert_close(after[..., :N], model.rssm.advance(before, batch["action"]))
    assert_close(batch["next", "reward"], model.reward(after).mean)
    with pytest.raises(ValueError, match=r"action has shape \[50\], but this model needs \[50, 4\]"):
        model(starts, torch.zeros(50, dtype=torch.long))


@pytest.mark.parametrize("shape", [(1, 5, 5), (1, 12, 12), (2, 13, 40), (4, 84, 84)])
def test_the_decoder_draws_images_of_any_size(shape):
    assert ConvDecoder(3, shape, depth=2)(torch.randn(2, 1, 3)).shape == (2, 1, *shape)
