"""The batched search against a plain recursive one, and what it finds in small games."""

import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

import rl_envs
from rl_collectors import EXP3, MCTS, PUCT, UCB1, Collector, Edges, UCB1Tuned, evaluate
from rl_collectors.search.tree import Trees
from rl_envs.transforms import ShowHidden
from rl_specs import Bounded, Categorical, Composite


class Network(nn.Module):
    def __init__(self, env):
        super().__init__()
        self.linear = nn.Linear(env.observation_spec.shape.numel(), env.action_spec.n + 1)

    def forward(self, observation):
        output = self.linear(observation.flatten(1).float())
        return 2 * output[:, 1:], output[:, 0].tanh()


class Wander(rl_envs.TensorEnv):
    """Every move pays, action 2 keeps the turn, and games are both terminated and truncated."""

    def __init__(self, players=2, **options):
        state = Composite(observation=Bounded(-1.0, 1.0, (1,)), player=Categorical(players))
        super().__init__(rl_envs.EnvSpecs(state, Categorical(3)), **options)

    def initial(self, count):
        zeros = torch.zeros(count, dtype=torch.int64)
        place = torch.rand(count, 1, generator=self.generator)
        return {"observation": place, "player": zeros, "hidden": {"moves": zeros}}

    def transition(self, state, action):
        place, moves = (3 * state["observation"][:, 0] + 2 * action).sin(), state["hidden"]["moves"] + 1
        return {
            "observation": place[:, None],
            "player": state["player"] ^ (action != 2),
            "hidden": {"moves": moves},
            "reward": place * 0.5,
            "terminated": place > 0.9,
            "truncated": moves >= 3,
        }


class Node:
    """The textbook search, on one state and in Python's floats."""

    def __init__(self, search, env, state):
        self.search, self.env, self.state = search, env, state
        logits, value = search.network(state["observation"])
        mask = state.get("action_mask", torch.ones_like(logits))[0]
        odds = {action: math.exp(logits[0, action]) for action in range(len(mask)) if mask[action]}
        self.prior = {action: odd / sum(odds.values()) for action, odd in odds.items()}
        self.value, self.children, self.returns = value.item(), {}, {action: [] for action in odds}

    def score(self, action):
        seen = [x for returns in self.returns.values() for x in returns]
        low, high = self.search.value_range or (min([self.value, *seen]), max([self.value, *seen]))
        scaled = [(x - low) / max(high - low, 1e-8) for x in self.returns[action] or [self.value]]
        rule, visits, mean = self.search.score, len(self.returns[action]), sum(scaled) / len(scaled)
        if isinstance(rule, PUCT):
            return mean + rule.c * self.prior[action] * math.sqrt(max(len(seen), 1)) / (1 + visits)
        if visits == 0:
            return math.inf
        ratio = math.log(len(seen)) / visits
        if isinstance(rule, UCB1):
            return mean + rule.c * math.sqrt(ratio)
        variance = sum((x - mean) ** 2 for x in scaled) / visits
        return mean + math.sqrt(ratio * min(0.25, variance + math.sqrt(rule.c * ratio)))

    def simulate(self):
        action = max(self.prior, key=self.score)
        fresh = action not in self.children
        if fresh:
            after = self.env.transition(self.state, torch.tensor([action]))
            self.children[action] = Node(self.search, self.env, after)
        child = self.children[action]
        if child.state["terminated"]:
            following = 0.0
        else:
            following = child.value if fresh or child.state.get("truncated") else child.simulate()
        sign = 1 if child.state.get("player") == self.state.get("player") else -1
        self.returns[action].append(child.state["reward"].item() + self.search.gamma * sign * following)
        return self.returns[action][-1]


@pytest.mark.parametrize("score", [PUCT(), UCB1(0.3), UCB1Tuned(0.001)], ids=repr)
@pytest.mark.parametrize(
    ("name", "opening", "value_range"),
    [("native/TicTacToe", 4, (-1, 1)), ("native/CartPole-v1", 9, None), (Wander, 1, None)],
)
@torch.no_grad()
def test_batched_search_equals_a_recursive_one(name, opening, value_range, score):
    env = rl_envs.make(name, 4, seed=0)
    env.append(ShowHidden(env)).rollout(opening)
    search = MCTS(env, Network(env), simulations=40, score=score, gamma=0.9, value_range=value_range)
    roots = TensorDict(env.full_state, [4]).clone()
    found = env.rollout(1, search)[:, 0]
    for row in range(4):
        root = Node(search, env, roots[row : row + 1].to_dict())
        value = sum(root.simulate() for _ in range(40)) / 40
        visits = [len(root.returns.get(action, [])) for action in range(env.action_spec.n)]
        assert (found["search_policy"][row] * 40).round().tolist() == visits
        assert found["search_value"][row].item() == pytest.approx(value, abs=1e-5)
        assert visits[found["action"][row]] == max(visits)


def test_exp3_follows_the_papers_weights():
    legal = torch.tensor([[True, False, True, True]])
    trees = Trees(legal / 3, legal, torch.zeros(1), simulations=40, score=EXP3(0.3), value_range=(-1, 1))
    weights, end = {0: 1.0, 2: 1.0, 3: 1.0}, torch.ones(1, dtype=torch.bool)
    for reward in 2 * torch.rand(40, 1) - 1:
        chances = [0.7 * weights[a] / sum(weights.values()) + 0.1 if a in weights else 0 for a in range(4)]
        assert EXP3(0.3)(trees.edges(trees.roots))[0].tolist() == pytest.approx(chances, abs=1e-5)
        action = trees.action[trees.roots].item()
        weights[action] *= math.exp(0.1 * (reward.item() + 1) / 2 / chances[action])
        leaf = {"prior": legal / 3, "legal": legal, "value": torch.zeros(1)}
        trees.grow(*trees.walk(), reward=reward, discount=torch.ones(1), ended=end, **leaf)
    assert min(weights.values()) > 1


def test_exp3_survives_weights_that_would_overflow():
    ones = torch.ones(1, 2)
    edges = Edges(ones.bool(), ones, ones, 1e6 * ones, torch.tensor([[1.0, 0.5]]), ones)
    assert_close(EXP3(0.1)(edges), torch.tensor([[0.95, 0.05]]))


def position(moves, count=1):
    env = rl_envs.make("native/TicTacToe", count)
    state = env.reset()
    for move in moves:
        _, state = env.step(state.set("action", torch.full((count,), move)))
    return env, state


@pytest.mark.parametrize("score", [PUCT(), UCB1(), UCB1Tuned(), EXP3(0.3)], ids=repr)
def test_without_a_network_every_score_wins_and_blocks(score):
    (env, wins), (_, blocks) = position([0, 3, 1, 4, 8], 2), position([0, 4, 8, 1, 7, 6], 2)
    found = MCTS(env, simulations=150, score=score, value_range=(-1, 1))(torch.cat([wins, blocks]))
    assert found["action"].tolist() == [5, 5, 2, 2]
    assert not found["search_policy"][~found["action_mask"]].any()


def test_playouts_give_the_movers_discounted_return():
    env = rl_envs.make("native/TicTacToe", 1, height=1, width=3, length=2, gravity=False)
    # After the first cell, the first player wins on the third move unless the second takes the middle.
    state = env.reset().expand(2000).clone()
    values = MCTS(env, simulations=1, gamma=0.5)(state)["search_value"]
    assert set(values.tolist()) == {0, 0.25}
    assert values.mean().item() == pytest.approx(0.125, abs=0.01)
    assert not MCTS(env, simulations=1, playout_steps=1)(state)["search_value"].any()


def test_search_from_hidden_state_catches_every_ball():
    env = rl_envs.make("native/Catch", 8, size=4)
    with pytest.raises(ValueError, match=r"needs \['ball', 'paddle'\].*ShowHidden"):
        env.rollout(1, MCTS(env))
    rl_envs.check_env(env.append(ShowHidden(env)))
    with Collector(lambda: env, MCTS(env, simulations=30), frames_per_batch=48, seed=0) as collector:
        outcome = next(collector)["next"]
    assert outcome["reward"][outcome["done"]].tolist() == [1] * 16


@pytest.mark.parametrize("temperature", [0.5, 1e-3])
def test_temperature_draws_by_visits(temperature):
    env, state = position([0, 4, 8], 3000)
    search = MCTS(env, Network(env), simulations=7, temperature=temperature, value_range=(-1, 1))
    found = search(state)
    expected = (found["search_policy"][0].log() / temperature).softmax(-1)
    assert_close(found["action"].bincount(minlength=9) / 3000, expected, atol=0.03, rtol=0)
    assert len(search.eval()(state)["action"].unique()) == 1


@pytest.mark.parametrize("alpha", [1e-3, 1.0])
def test_noise_is_legal_and_only_for_training(alpha):
    env, state = position([0, 4, 8], 200)
    search = MCTS(env, Network(env), simulations=1, noise=1.0, noise_alpha=alpha)
    assert search(state)["action"].unique().tolist() == [1, 2, 3, 5, 6, 7]
    assert len(search.eval()(state)["action"].unique()) == 1


def test_search_leaves_the_envs_chance_alone_and_repeats_with_a_seed():
    class Gamble(Wander):
        def transition(self, state, action):
            luck = torch.rand(len(action), generator=self.generator)
            return super().transition(state, action) | {"reward": luck}

    env = Gamble(num_envs=4).seed(0)
    state, search = env.append(ShowHidden(env)).reset(), MCTS(env, simulations=4)
    before = env.generator.get_state()
    assert not torch.equal(search(state)["search_value"], search(state)["search_value"])
    assert torch.equal(env.generator.get_state(), before)
    assert evaluate(env, search, 4, seed=1) == evaluate(env, search, 4, seed=1)


def test_values_of_terminal_states_may_be_nan_and_others_may_not():
    def network(observation):
        full = observation.sum((1, 2, 3)) == 9
        return torch.zeros(len(full), 9), torch.where(full, math.nan, 0.0)

    env, state = position([0, 4, 8, 1, 7, 6, 2, 5])
    assert MCTS(env, network, simulations=3)(state)["search_value"] == 0
    with pytest.raises(ValueError, match="NaN"):
        MCTS(env, lambda _: (torch.zeros(1, 9), torch.full((1,), math.nan)), simulations=2)(position([])[1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda _: MCTS(rl_envs.make("CartPole-v1")), "needs a TensorEnv"),
        (lambda _: MCTS(rl_envs.make("native/Pendulum-v1")), "one categorical action"),
        (lambda _: MCTS(Wander(players=3)), "one player or two"),
        (lambda env: MCTS(env, simulations=0), "simulations is 0"),
        (lambda env: MCTS(env, value_range=(1, -1)), "value_range is"),
        (lambda env: MCTS(env, score="puct"), "such as PUCT"),
        (lambda env: MCTS(env, simulations=10**9)(env.reset()), "edges, the limit"),
        (lambda env: MCTS(env)(env.reset()[0]), r"batch size \[env\]"),
        (lambda env: MCTS(env, lambda x: (x, x))(env.reset()), r"needs \[1, 9\] and \[1\]"),
        (lambda _: PUCT(-1), "c is -1"),
        (lambda _: EXP3(0), "gamma is 0"),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(rl_envs.make("native/TicTacToe"))
