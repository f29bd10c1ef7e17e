"""CEM and MPPI against loops, and in envs and models with a known best plan."""

import copy
import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

import rl_envs
from rl_collectors import CEM, MPPI, Collector, evaluate
from rl_specs import Bounded, Categorical, Composite, Unbounded

PLANNERS = pytest.mark.parametrize("planner", [CEM, MPPI])
LINE = Bounded(-1.0, 1.0, (1,))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def at(observation):
    observation = torch.as_tensor(observation)
    return TensorDict(
        observation=observation,
        is_init=torch.ones(len(observation), dtype=torch.bool),
        batch_size=len(observation),
    )


def drift(position, action):
    """Ends far from the origin, where it pays nonsense that must not count."""
    moved = position + action
    reward = torch.where(position.norm(dim=-1) > 6, torch.nan, -moved.square().sum(-1))
    return moved, reward, moved.norm(dim=-1) > 6


@PLANNERS
def test_plans_equal_a_float64_loop(planner):
    n, gamma, sigma = 3, 0.9, 0.7
    spec, start = Bounded(0.0, 3.0, (n,)), torch.randn(n, n) - 1
    options = {"horizon": n, "candidates": n, "iterations": 2, "sigma": sigma, "gamma": gamma}
    options |= {"elites": 2} if planner is CEM else {"temperature": 20.0}
    torch.manual_seed(1)
    output = planner(drift, spec, value=lambda position: position.sum(-1), **options)(at(start))
    torch.manual_seed(1)
    noises = [torch.randn(n, n, n, n).double() for _ in range(2)]

    def score(position, plan):
        total = 0.0
        for time, numbers in enumerate(plan):
            position, reward, ended = drift(position, 1.5 + 1.5 * numbers)
            total += gamma**time * float(reward)
            if ended:
                endings.append(time)
                return total
        return total + gamma**n * float(position.sum())

    endings = []
    for env in range(n):
        mean, spread = 0.0, sigma
        for noise in noises:
            plans = [(mean + spread * each).clamp(-1, 1) for each in noise[env]]
            scores = [score(start[env].double(), plan) for plan in plans]
            if planner is CEM:
                first, second = (plans[i] for i in sorted(range(n), key=scores.__getitem__)[-2:])
                mean, spread = (first + second) / 2, (first - second).abs() / math.sqrt(2)
            else:
                weights = [math.exp(each / 20) for each in scores]
                mean = sum(weight * plan for weight, plan in zip(weights, plans, strict=True)) / sum(weights)
        assert_close(output["action"][env], (1.5 + 1.5 * mean[0]).float())
        assert_close(output["next", "plan"][env], torch.cat((mean[1:], torch.zeros(1, n))).float())
    assert min(endings) < n - 1
    assert len(endings) < 2 * n * n


@PLANNERS
def test_native_pendulum_is_swung_up_and_held(planner):
    env = rl_envs.make("native/Pendulum-v1", num_envs=2, seed=0)
    env.reset()
    env.full_state["physics"][:] = torch.tensor([[math.pi, 0.0], [-2.5, 0.0]])
    cosine = env.rollout(100, planner(env, candidates=64))["observation"][..., 0]
    assert cosine[:, 1].max() < -0.6
    assert cosine[:, -10:].min() > 0.95


@PLANNERS
def test_discrete_actions_catch_every_ball(planner):
    env = rl_envs.make("native/Catch", num_envs=8, scale=1)
    assert evaluate(env, planner(env, horizon=6, iterations=3), 16, seed=0).mean_return == 1


def test_composite_actions_and_observations():
    spec = Composite(gear=Categorical(3), push=Bounded(4.0, 8.0, (2,)))

    def model(observation, action):
        miss = (action["push"] - observation["push"]).abs().sum(-1)
        return observation, (action["gear"] == observation["gear"]).float() - miss

    wanted = TensorDict(gear=[2, 0], push=[[5.0, 7.0], [7.5, 4.0]], batch_size=[2])
    state = TensorDict(observation=wanted, is_init=[True, True], batch_size=[2])
    action = CEM(model, spec, horizon=1, iterations=8)(state)["action"]
    assert action["gear"].tolist() == [2, 0]
    assert_close(action["push"], wanted["push"], atol=0.05, rtol=0)


def test_a_twin_gives_the_plans_of_the_batched_transition():
    options = {"horizon": 3, "candidates": 4, "gamma": 0.9, "value": lambda observation: observation[:, 0]}
    rollouts = []
    for twin in (None, rl_envs.make("native/Pendulum-v1", num_envs=2)):
        env = rl_envs.make("native/Pendulum-v1", num_envs=2, seed=0)
        torch.manual_seed(0)
        rollouts.append(env.rollout(3, MPPI(env, twin=twin, **options)))
    assert_close(*(rollout["action"] for rollout in rollouts))


def test_planning_in_a_gymnasium_env_balances_it_and_leaves_it_alone():
    env, twin, replay = (rl_envs.make("CartPole-v1", seed=0) for _ in range(3))
    planner = CEM(
        env, twin=twin, horizon=3, candidates=8, iterations=1, value=lambda x: -x[:, 2:].sum(1).abs()
    )
    rollout = env.rollout(40, planner)
    assert not rollout["next", "done"].any()
    actions = iter(rollout["action"].unbind(1))
    again = replay.rollout(40, lambda state: state.set("action", next(actions)))
    assert torch.equal(again["observation"], rollout["observation"])


def test_a_time_limit_in_a_twin_bootstraps_from_the_final_observation():
    def model(position, action):
        return position + action, -action[:, 0] / 4

    env, twin = (
        rl_envs.make("native/Model", model=model, starts=torch.zeros(1, 1), action_spec=LINE, max_steps=1)
        for _ in range(2)
    )
    planner = CEM(env, twin=twin, horizon=2, candidates=16, iterations=3, value=lambda position: position)
    assert env.rollout(1, planner)["action"].item() > 0.9


@PLANNERS
def test_a_plan_is_carried_within_an_episode_only(planner):
    state = (
        at(torch.zeros(2, 1)).set("is_init", torch.tensor([False, True])).set("plan", torch.ones(2, 2, 1) / 2)
    )
    output = planner(drift, LINE, horizon=2, sigma=1e-6)(state)
    assert_close(output["action"], torch.tensor([[0.5], [0.0]]), atol=1e-4, rtol=0)


def test_a_collector_resumes_a_planner_exactly_and_a_model_is_among_its_weights():
    class Model(nn.Linear):
        def forward(self, observation, action):
            return observation, super().forward(action)

    planner = MPPI(Model(1, 1), Bounded(-2.0, 2.0, (1,)), horizon=3, candidates=8)
    assert list(planner.state_dict()) == ["model.weight", "model.bias"]
    first, second = (
        Collector(lambda: rl_envs.make("native/Pendulum-v1"), planner, frames_per_batch=2, seed=0)
        for _ in range(2)
    )
    with first, second:
        next(first)
        second.load_state_dict(first.state_dict())
        with torch.random.fork_rng():
            expected = next(first)
        assert torch.equal(next(second)["action"], expected["action"])


@PLANNERS
def test_sequences_on_which_the_model_diverges_rank_last(planner):
    def model(position, action):
        return position, torch.where(action > 0, torch.inf, 10 * action)

    assert -0.3 < planner(model, LINE, horizon=1)(at([[0.0]]))["action"].item() <= 0
    with pytest.raises(ValueError, match="no sequence a finite return"):
        planner(model, LINE, horizon=1, sigma=1e-6)(
            at([[0.0]]).update({"is_init": [False], "plan": [[[1.0]]]})
        )


def test_a_planner_refuses_to_act_in_another_env_than_its_own():
    env, other = (rl_envs.make("native/Pendulum-v1", seed=seed) for seed in (0, 1))
    with pytest.raises(ValueError, match="very env that is stepped"):
        other.rollout(1, CEM(env))
    env.reset()
    with pytest.raises(ValueError, match="very env that is stepped"):
        env.rollout(2, copy.deepcopy(CEM(env, horizon=2)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CEM(drift), "needs the env's action_spec"),
        (lambda: CEM(drift, Unbounded((1,))), "finite bounds"),
        (lambda: CEM(drift, Bounded(0.0, math.inf, (1,))), "finite bounds"),
        (lambda: CEM(drift, LINE, horizon=0), "horizon=0"),
        (lambda: CEM(drift, LINE, candidates=4, elites=5), "elites is 5"),
        (lambda: MPPI(drift, LINE, temperature=0), "temperature is 0"),
        (lambda: CEM(lambda x, action: x, LINE)(at([[0.0]])), "must return"),
        (lambda: CEM(lambda x, action: (x, x.sum()), LINE)(at([[0.0]])), r"reward .* has shape \[\]"),
        (lambda: CEM(rl_envs.make("native/Catch", 2), twin=rl_envs.make("native/Catch")), "same arguments"),
        (lambda: CEM(rl_envs.make("native/Catch", transforms=[rl_envs.Transform()])), "`twin`"),
        (lambda: (env := rl_envs.make("native/TicTacToe")).rollout(1, CEM(env)), "action_mask"),
    ],
)
def test_bad_arguments_name_their_cause(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_planner_ignores_the_plan_that_one_with_another_horizon_left():
    env = rl_envs.make("native/Pendulum-v1", num_envs=2, seed=0)
    env.rollout(1, CEM(env, horizon=20))
    planner = CEM(lambda x, action: (x, -(action - 1).abs()), env.action_spec, horizon=1, iterations=5)
    assert (env.rollout(1, planner)["action"] - 1).abs().max() < 0.05
