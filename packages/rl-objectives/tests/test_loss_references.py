"""Each loss against a float64 loop over single steps, written from its paper with torch's distributions."""

import itertools
import math

import pytest
import torch
from loss_cases import ALPHA, GAMMA, N, evaluate, gradients, make_case, noise_for
from torch import distributions
from torch.testing import assert_close

STEPS = list(itertools.product(range(N), repeat=2))


def legal_actions(step):
    mask = step["action_mask"]
    return (mask if isinstance(mask, torch.Tensor) else mask["choice"]).nonzero().flatten().tolist()


def choice_log_probs(logits, step):
    legal = legal_actions(step)
    return {a: logits[a] - logits[legal].exp().sum().log() for a in legal}


def choice_entropy(logits, step):
    return -sum(p.exp() * p for p in choice_log_probs(logits, step).values())


def squashed(loc, log_scale):
    """The density, and the action that the test actor draws."""
    normal = distributions.Independent(distributions.Normal(loc, log_scale.exp()), 1)
    density = distributions.TransformedDistribution(normal, distributions.TanhTransform())
    return density, (loc + log_scale.exp() * noise_for(loc)).tanh()


def straight_through(logits, step, exponential):
    legal = legal_actions(step)
    soft = torch.zeros_like(logits)
    soft[legal] = (logits - exponential.log())[legal].softmax(0)
    return (soft == soft.max()).double() + soft - soft.detach()


def backup(step, next_value):
    return step["next", "reward"] + (0.0 if step["next", "terminated"] else GAMMA) * next_value.detach()


def huber(error):
    return 0.5 * error**2 if abs(error) < 1 else abs(error) - 0.5


def quantile_huber(quantiles, targets):
    pairs = itertools.product(enumerate(quantiles), targets)
    total = sum(abs((i + 0.5) / N - float(t < q)) * huber(t - q) for (i, q), t in pairs)
    return total / (N * len(targets))


def score(actor, step):
    """The log-probability of the step's action, and the policy's entropy."""
    loc, log_scale, logits = actor.net(step["observation"]).chunk(3)
    if actor.kind == "discrete":
        return choice_log_probs(logits, step)[int(step["action"])], choice_entropy(logits, step)
    # TanhNormal's entropy is estimated from a fresh draw; `entropy_noise` replays it.
    density, _ = squashed(loc, log_scale)
    entropy = -density.log_prob((loc + log_scale.exp() * step["entropy_noise"]).tanh())
    if actor.kind == "squashed":
        return density.log_prob(step["action"]), entropy
    choice = choice_log_probs(logits, step)[int(step["action", "choice"].argmax())]
    return density.log_prob(step["action", "real"]) + choice, entropy + 0.5 * choice_entropy(logits, step)


def v_trace(loss, row, t):
    """The importance-weighted advantage and the value target at time `t`."""
    step = row[t]
    rho = min(1.0, math.exp(score(loss.actor, step)[0].detach() - step["log_prob"]))
    value, next_value = (loss.critic(s["observation"])[0].detach() for s in (step, step["next"]))
    error = backup(step, next_value) - value
    if t + 1 < N and not (step["next", "terminated"] or step["next", "truncated"]):
        error = error + GAMMA * (
            v_trace(loss, row, t + 1)[1] - loss.critic(row[t + 1]["observation"])[0].detach()
        )
    return rho * error, value + rho * error


def on_policy(name, loss, batch):
    batch["entropy_noise"] = torch.randn(N, N, N, dtype=torch.float64)
    for b, t in STEPS:
        step = batch[b, t]
        log_prob, entropy = score(loss.actor, step)
        value = torch.zeros(()) if loss.critic is None else loss.critic(step["observation"])[0]
        advantage, target, ratio = (
            step["advantage"],
            step["value_target"],
            (log_prob - step["log_prob"]).exp(),
        )
        if name.startswith("reinforce"):
            advantage = target - value.detach()
        elif name == "impala":
            advantage, target = v_trace(loss, batch[b], t)
        actor, critic = -log_prob * advantage, 0.0 if loss.critic is None else (value - target) ** 2
        if name == "ppo":
            advantage = (advantage - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
            actor = -min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            critic = max(critic, (value.clamp(step["value"] - 0.3, step["value"] + 0.3) - target) ** 2)
        elif name == "ppo-kl":
            actor = -ratio * advantage + 0.5 * (ratio - 1 - ratio.log())
        yield actor - 0.1 * entropy + 0.7 * critic, abs(value - target)


def q_learning(name, loss, batch):
    support = torch.tensor([-2.0, 0.0, 2.0], dtype=torch.float64)
    worth = {"c51": lambda x: (x.softmax(0) * support).sum(), "qr-dqn": torch.mean}.get(name, lambda x: x)
    for index in STEPS:
        step = batch[index]
        taken = loss.network(step["observation"])[step["action"]]
        scores = loss.target_network(step["next", "observation"])
        judge = scores if name == "dqn" else loss.network(step["next", "observation"])
        following = scores[max((worth(judge[a]), a) for a in legal_actions(step["next"]))[1]]
        if name == "c51":
            moved = list(zip(backup(step, support).clamp(-2, 2), following.softmax(0), strict=True))
            target = [sum(p * max(0.0, 1 - abs(z - atom) / 2) for z, p in moved) for atom in support]
            entropy = -sum(m * p.log() for m, p in zip(target, taken.softmax(0), strict=True))
            yield entropy, entropy
        elif name == "qr-dqn":
            error = quantile_huber(taken, backup(step, following))
            yield N * error, error
        else:
            error = taken - backup(step, following)
            yield error**2 if name == "dqn" else huber(error), abs(error)


def frozen(critic, *inputs):
    return torch.func.functional_call(critic, {k: p.detach() for k, p in critic.named_parameters()}, inputs)


def draws(kind):
    return getattr(torch.empty(N, N, N, dtype=torch.float64), kind)()


def deterministic(name, loss, batch):
    smoothing = (draws("normal_") * {"ddpg": 0.0, "td3": 0.6, "td3-hybrid": 0.2}[name]).clamp(-0.5, 0.5)
    next_exponential, exponential = draws("exponential_"), draws("exponential_")

    def act(actor, step, noise, exponential):
        loc, _, logits = actor.net(step["observation"]).chunk(3)
        real = (loc.tanh() + noise).clamp(-1, 1)
        return (
            {"real": real, "choice": straight_through(logits, step, exponential)}
            if "hybrid" in name
            else real
        )

    for index in STEPS:
        step = batch[index]
        next_action = act(loss.target_actor.module, step["next"], smoothing[index], next_exponential[index])
        target = backup(step, loss.target_critic(step["next", "observation"], next_action).min())
        errors = loss.critic(step["observation"], step["action"]).flatten() - target
        own = frozen(loss.critic, step["observation"], act(loss.actor, step, 0.0, exponential[index]))
        yield (errors**2).mean() - own.flatten()[0], errors.abs().mean()


def soft_action(name, heads, step, exponential):
    """The drawn action, the entropy estimate and the entropy target."""
    loc, log_scale, logits = heads.chunk(3)
    density, real = squashed(loc, log_scale)
    if "hybrid" not in name:
        return real, -density.log_prob(real), -N
    action = {"real": real, "choice": straight_through(logits, step, exponential)}
    goal = -N + 0.5 * 0.5 * math.log(len(legal_actions(step)))
    return action, 0.5 * choice_entropy(logits, step) - density.log_prob(real), goal


def soft_actor_term(loss, value, entropy, goal):
    return -value - ALPHA * entropy + loss.log_alpha * (entropy.detach() - goal)


def soft(name, loss, batch):
    subset = torch.randperm(N)[:2] if name == "redq" else slice(None)
    next_exponential, exponential = draws("exponential_"), draws("exponential_")
    for index in STEPS:
        step, following = batch[index], batch[index]["next"]
        heads, next_heads = (loss.actor.net(s["observation"]) for s in (step, following))
        action, entropy, _ = soft_action(name, next_heads, following, next_exponential[index])
        next_values = loss.target_critic(following["observation"], action)
        values = loss.critic(step["observation"], step["action"])
        if name == "tqc":
            kept = torch.stack(sorted(next_values.flatten())[: N * (N - 1)])
            critic = priority = (
                sum(quantile_huber(v, backup(step, kept + ALPHA * entropy)) for v in values) / N
            )
        else:
            errors = values - backup(step, next_values[subset].min() + ALPHA * entropy)
            critic, priority = (errors**2).mean(), errors.abs().mean()
        action, entropy, goal = soft_action(name, heads, step, exponential[index])
        own = frozen(loss.critic, step["observation"], action)
        value = own.mean() if name in ("redq", "tqc") else own.min()
        yield critic + soft_actor_term(loss, value, entropy, goal), priority


def discrete_sac(name, loss, batch):
    def expectation(critic, step):
        logits, values = loss.actor.net(step["observation"])[-N:], critic(step["observation"]).detach()
        value = sum(p.exp() * values[:, a].min() for a, p in choice_log_probs(logits, step).items())
        return value, choice_entropy(logits, step)

    for index in STEPS:
        step = batch[index]
        next_value, next_entropy = expectation(loss.target_critic, step["next"])
        errors = loss.critic(step["observation"])[:, step["action"]] - backup(
            step, next_value + ALPHA * next_entropy
        )
        actor = soft_actor_term(
            loss, *expectation(loss.critic, step), 0.5 * math.log(len(legal_actions(step)))
        )
        yield (errors**2).mean() + actor, errors.abs().mean()


def crossq(name, loss, batch):
    """Batch statistics couple the steps, so the networks see them together, in the modes the paper gives."""
    steps = [batch[index] for index in STEPS]
    following = [step["next"] for step in steps]

    def act(states, training):
        heads = loss.actor.train(training).net(torch.stack([state["observation"] for state in states]))
        rows = zip(heads, states, draws("exponential_").flatten(0, 1), strict=True)
        return [soft_action(name, *row) for row in rows]

    def join(actions):
        if "hybrid" not in name:
            return torch.stack(actions)
        return {part: torch.stack([action[part] for action in actions]) for part in ("real", "choice")}

    with torch.no_grad():
        next_draws = act(following, training=False)
    actions = join([step["action"] for step in steps] + [draw[0] for draw in next_draws])
    values = loss.critic.train()(torch.stack([s["observation"] for s in steps + following]), actions)
    own_draws = act(steps, training=True)
    for i, (step, (action, entropy, goal)) in enumerate(zip(steps, own_draws, strict=True)):
        errors = values[:, i] - backup(step, values[:, len(steps) + i].min() + ALPHA * next_draws[i][1])
        own = frozen(loss.critic.eval(), step["observation"], action).min()
        yield (errors**2).mean() + soft_actor_term(loss, own, entropy, goal), errors.abs().mean()


def rnd(name, loss, batch):
    for index in STEPS:
        observation = batch[index]["next", "observation"]
        error = sum((loss.predictor(observation) - loss.target(observation)) ** 2) / N
        yield error, error


REFERENCES = {
    **dict.fromkeys(["reinforce", "reinforce-baseline", "a2c", "ppo", "ppo-kl", "impala"], on_policy),
    **dict.fromkeys(["dqn", "double-dqn", "c51", "qr-dqn"], q_learning),
    **dict.fromkeys(["ddpg", "td3", "td3-hybrid"], deterministic),
    **dict.fromkeys(["sac", "sac-hybrid", "redq", "tqc"], soft),
    **dict.fromkeys(["crossq", "crossq-hybrid"], crossq),
    "discrete-sac": discrete_sac,
    "rnd": rnd,
}


@pytest.mark.parametrize("name", REFERENCES)
def test_loss_gradients_and_priorities_match_a_loop(name):
    assert_matches(name, REFERENCES[name])


def assert_matches(name, reference):
    """`reference` yields each step's loss and priority, which is NaN for a loss that gives none."""
    output, ours = evaluate(*make_case(name, reduction="none"))
    loss, batch = make_case(name)
    torch.manual_seed(1)
    expected, priority = (torch.stack(x).view(N, N) for x in zip(*reference(name, loss, batch), strict=True))
    expected = expected * batch["weight"]
    assert_close(output.loss, expected)
    assert_close(output.priority, None if priority.isnan().all() else priority)
    assert_close(ours, gradients(loss, expected.sum()))
    assert_close(evaluate(*make_case(name))[0].loss, expected.mean())
