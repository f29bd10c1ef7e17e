"""The offline, imitation and bandit losses against float64 loops, and importance sampling."""

import itertools
import math

import pytest
import torch
from loss_cases import ALPHA, CASES, N, make_case, noise_for
from test_loss_references import (
    REFERENCES,
    STEPS,
    assert_matches,
    backup,
    choice_entropy,
    choice_log_probs,
    frozen,
    huber,
    legal_actions,
    soft_actor_term,
    squashed,
)
from torch.testing import assert_close

from rl_objectives import losses
from rl_objectives.functional import importance_sampling
from rl_objectives.nn import MLP

NONE = torch.tensor(math.nan)


def heads(actor, step):
    return actor.net(step["observation"]).chunk(3)


def cloning(name, loss, batch):
    for index in STEPS:
        step = batch[index]
        loc, log_scale, logits = heads(loss.actor, step)
        choice = choice_log_probs(logits, step)[int(step["action", "choice"].argmax())]
        if name == "bc":
            yield sum((loc.tanh() - step["action", "real"]) ** 2) / N - choice, NONE
            continue
        density, drawn = squashed(loc, log_scale)
        entropy = 0.5 * choice_entropy(logits, step) - density.log_prob(drawn)
        goal = -N + 0.5 * 0.5 * math.log(len(legal_actions(step)))
        yield soft_actor_term(loss, density.log_prob(step["action", "real"]) + choice, entropy, goal), NONE


def gail(name, loss, batch):
    share = torch.rand(N, N, dtype=torch.float64)
    for index in STEPS:
        own, expert = (
            torch.cat((s["observation"], s["action"])) for s in (batch[index], batch[index]["expert"])
        )
        between = (share[index] * expert + (1 - share[index]) * own).requires_grad_()
        (slope,) = torch.autograd.grad(loss.discriminator(between), between, create_graph=True)
        own, expert = (loss.discriminator(pair)[0].sigmoid() for pair in (own, expert))
        yield -expert.log() - (1 - own).log() + 2 * (sum(slope**2) ** 0.5 - 1) ** 2, NONE


def bandit(name, loss, batch):
    for index in STEPS:
        step = batch[index]
        error = loss.network(step["observation"])[step["action"]] - step["next", "reward"]
        yield error**2, abs(error)


def td3_bc_and_fqe(name, loss, batch):
    judged = {
        i: frozen(loss.critic, batch[i]["observation"], loss.actor(batch[i]["observation"])) for i in STEPS
    }
    typical = sum(abs(values[0, 0].item()) for values in judged.values()) / len(STEPS)
    for index in STEPS:
        step, following = batch[index], batch[index]["next", "observation"]
        values = loss.target_critic(
            following, (loss.actor if name == "fqe" else loss.target_actor)(following)
        )
        target = backup(step, values.mean() if name == "fqe" else values.min())
        errors = loss.critic(step["observation"], step["action"]) - target
        distance = sum((loss.actor(step["observation"]) - step["action"]) ** 2) / N
        actor = 0.0 if name == "fqe" else distance - 2.5 / typical * judged[index][0, 0]
        yield (errors**2).mean() + actor, errors.abs().mean()


def iql(name, loss, batch):
    def taken(critic, step):
        if name == "iql":
            return critic(step["observation"], step["action"])
        return critic(step["observation"])[:, step["action"]]

    for index in STEPS:
        step = batch[index]
        loc, log_scale, logits = heads(loss.actor, step)
        if name == "iql":
            log_prob = squashed(loc, log_scale)[0].log_prob(step["action"])
        else:
            log_prob = choice_log_probs(logits, step)[int(step["action"])]
        errors = taken(loss.critic, step) - backup(step, loss.value(step["next", "observation"])[0])
        advantage = taken(loss.target_critic, step).min() - loss.value(step["observation"])[0]
        value = abs(0.8 - float(advantage < 0)) * advantage**2
        weight = min(math.exp(2 * advantage.item()), 1.5)
        yield (errors**2).mean() + value - weight * log_prob, errors.abs().mean()


def discrete_cql(name, loss, batch):
    for index in STEPS:
        step, following = batch[index], batch[index]["next", "observation"]
        values = loss.network(step["observation"])
        best = max((loss.network(following)[a], a) for a in legal_actions(step["next"]))[1]
        error = values[step["action"]] - backup(step, loss.target_network(following)[best])
        gap = sum(values[a].exp() for a in legal_actions(step)).log() - values[step["action"]]
        yield huber(error) + 2 * gap, abs(error)


def cql(name, loss, batch):
    uniform = 2 * torch.rand(N, N, N, N, dtype=torch.float64) - 1

    def proposals(step):
        loc, log_scale, _ = (part.detach() for part in heads(loss.actor, step))
        actions = [(loc + log_scale.exp() * noise_for(loc + i)).tanh() for i in range(N)]
        return [(action, squashed(loc, log_scale)[0].log_prob(action).exp()) for action in actions]

    for b, t in STEPS:
        step, following = batch[b, t], batch[b, t]["next"]
        next_values = torch.stack(
            [loss.target_critic(following["observation"], a) for a, _ in proposals(following)]
        )
        values = loss.critic(step["observation"], step["action"])
        errors = values - backup(step, next_values.max(0).values.min())
        sampled = proposals(step) + proposals(step if following["terminated"] else following)
        sampled += [(action, 0.5**N) for action in uniform[:, b, t]]
        integral = sum(loss.critic(step["observation"], a).exp() / density for a, density in sampled)
        gap, multiplier = (integral.log() - values).mean(), loss.penalty.log_multiplier
        penalty = 2 * multiplier.detach().exp() * gap - multiplier * (gap.detach() - 0.5)
        density, action = squashed(*heads(loss.actor, step)[:2])
        own = frozen(loss.critic, step["observation"], action).min()
        actor = soft_actor_term(loss, own, -density.log_prob(action), -N)
        yield (errors**2).mean() + penalty + actor, errors.abs().mean()


OFFLINE = {
    **dict.fromkeys(["bc", "online-dt"], cloning),
    **dict.fromkeys(["td3-bc", "fqe"], td3_bc_and_fqe),
    **dict.fromkeys(["iql", "discrete-iql"], iql),
    "gail": gail,
    "bandit": bandit,
    "cql": cql,
    "discrete-cql": discrete_cql,
}


@pytest.mark.parametrize("name", [name for name in CASES if name not in REFERENCES])
def test_loss_gradients_and_priorities_match_a_loop(name):
    assert_matches(name, OFFLINE[name])


@pytest.mark.parametrize(("target_gap", "rises"), [(-100.0, True), (100.0, False)])
def test_the_penalty_weight_rises_only_while_the_gap_is_above_its_target(target_gap, rises):
    loss, batch = make_case("cql", target_gap=target_gap)
    loss.critic_loss(batch).loss.backward()
    assert (loss.penalty.log_multiplier.grad < 0) == rises
    assert loss.alpha == pytest.approx(ALPHA)


def test_cloning_refuses_a_column_of_actions_against_a_row_of_predictions():
    batch = make_case("iql")[1]
    with pytest.raises(
        ValueError, match=r"action has shape \[3, 3, 3\], but actor_output has shape \[3, 3, 1\]"
    ):
        losses.BCLoss(MLP(N, [], 1).double())(batch)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("per_decision", [False, True])
def test_importance_sampling_is_exact_on_every_episode_of_a_small_task(per_decision, weighted):
    """A fair coin plays up to three steps. Action 1 pays 1 and goes on; action 0 pays 5 and ends."""
    actions = torch.tensor(list(itertools.product([0, 1], repeat=3)), dtype=torch.float64)
    mask = torch.cat((torch.ones(8, 1), actions[:, :-1].cumprod(1)), 1).bool()
    reward = torch.where(mask, 5 - 4 * actions, math.nan)
    log_ratio = torch.where(mask, (0.2 + 0.6 * actions).log() - math.log(0.5), math.nan)
    value = 0.0
    for _ in range(3):
        value = 0.2 * 5 + 0.8 * (1 + 0.9 * value)
    options = {"mask": mask, "per_decision": per_decision, "weighted": weighted}
    assert importance_sampling(reward, log_ratio, 0.9, **options).mean().item() == pytest.approx(value)


def test_weighted_importance_sampling_survives_huge_and_vanishing_weights():
    reward = torch.tensor([[1.0, 2.0, 4.0], [3.0, 8.0, 16.0]])
    log_ratio = torch.tensor([[500.0, 500.0, -math.inf], [500.0, -math.inf, 0.0]])
    assert_close(
        importance_sampling(reward, log_ratio).mean(), torch.tensor((1 + 3) / 2 + 2), atol=1e-3, rtol=0
    )
