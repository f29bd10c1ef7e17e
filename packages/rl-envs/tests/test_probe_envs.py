import itertools

import numpy as np
import pytest
import torch

from rl_envs import make

ACTIONS = ["discrete", "multi-discrete", "multi-binary", "continuous", "hybrid"]
MASKABLE = ["discrete", "multi-discrete", "hybrid"]
OBSERVATIONS = ["vector", "discrete", "dict", "pixels"]
KINDS = [(action, False) for action in ACTIONS] + [(action, True) for action in MASKABLE]


def mean_return(rollout):
    return float(rollout["next", "reward"].sum() / rollout["next", "done"].sum())


def fitted_values(rollout, gamma, bootstrap=None, stop="terminated"):
    """Tabular TD on one-hot observations."""
    state, following = rollout["observation"].argmax(-1), rollout["next", "observation"].argmax(-1)
    following = following if bootstrap is None else bootstrap
    values = torch.zeros(rollout["observation"].shape[-1])
    for _ in range(30):
        target = rollout["next", "reward"] + gamma * torch.where(rollout["next", stop], 0, values[following])
        values = torch.stack([target[state == each].mean() for each in range(len(values))])
    return values


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("ConstantReward", [1]),
        ("ObservedReward", [-1, 1]),
        ("DiscountedReward", [0.5, 1]),
        ("Truncated", [1, 2]),
    ],
)
@pytest.mark.parametrize("action", ["discrete", "continuous"])
def test_known_values_are_those_that_td_learning_finds(name, values, action):
    env = make(f"probe/{name}", num_envs=8, seed=0, action=action)
    observations, known = env.known_values(gamma=0.5)
    assert known.tolist() == values
    assert torch.equal(observations, torch.eye(len(values)))
    assert fitted_values(env.rollout(10), 0.5).tolist() == pytest.approx(values)


def test_truncated_probe_exposes_both_bootstrapping_faults():
    rollout = make("probe/Truncated", num_envs=256, seed=0).rollout(9)
    after_reset = rollout["observation"][:, 1:].argmax(-1)
    assert fitted_values(rollout, 0.5, stop="done").tolist() == [0, 1]
    assert fitted_values(rollout[:, :-1], 0.5, after_reset).tolist() == pytest.approx([0.5, 1.5], abs=0.1)


@pytest.mark.parametrize("name", ["Cue", "TeamCue"])
@pytest.mark.parametrize(("action", "masked"), KINDS)
def test_cue_options_combine_and_the_expert_scores_one(name, action, masked):
    for observation, delay in zip(OBSERVATIONS, (0, 2, 1, 0), strict=True):
        env = make(
            f"probe/{name}", 6, seed=0, action=action, masked=masked, observation=observation, delay=delay
        )
        rollout = env.rollout(2 * (delay + 1), env.expert)
        assert rollout["next", "reward"].tolist() == [([0] * delay + [1]) * 2] * 6
        assert rollout["next", "terminated"].tolist() == [([False] * delay + [True]) * 2] * 6
        for steps in (rollout, env.rollout(3)):
            env.state_spec.assert_is_in(steps)
            env.specs.step.assert_is_in(steps["next"])
            env.action_spec.assert_is_in(steps["action"])


@pytest.mark.parametrize("observation", OBSERVATIONS)
def test_the_observation_shows_the_cue_and_then_hides_it(observation):
    env = make("probe/Cue", 64, seed=0, observation=observation, delay=2)
    rollout = env.rollout(3, env.expert)
    seen = rollout.select("observation").flatten_keys().values()
    rows = torch.cat([leaf.reshape(64, 3, -1).float() for leaf in seen], -1)
    with_answer = torch.cat([rows[:, 0], rollout["action"][:, 2:]], -1)
    assert len(rows[:, 0].unique(dim=0)) == len(with_answer.unique(dim=0)) == 4
    assert [len(rows[:, time].unique(dim=0)) for time in (1, 2)] == [1, 1]


@pytest.mark.parametrize(
    ("action", "best"), [("discrete", 0.25), ("multi-discrete", 0.375), ("multi-binary", 0.5)]
)
def test_best_return_of_an_action_that_ignores_the_cue(action, best):
    env = make("probe/Cue", 4096, seed=0, action=action)
    returns = [
        mean_return(env.rollout(1, lambda state, one=one: state.set("action", one.expand(4096, *one.shape))))
        for one in env.action_spec.enumerate()
    ]
    assert max(returns) == pytest.approx(best, abs=0.03)


def test_continuous_actions_score_half_in_the_middle_and_less_when_not_rescaled():
    env = make("probe/Cue", 4096, seed=0, action="continuous")
    middle = torch.tensor([3.0, -4.0]).expand(4096, 2)
    assert mean_return(env.rollout(1, lambda state: state.set("action", middle))) == pytest.approx(
        0.5, abs=0.01
    )
    assert mean_return(env.rollout(1, lambda state: state.set("action", middle.tanh()))) < -1


def test_the_tempting_action_pays_when_legal_and_raises_when_not():
    env = make("probe/Cue", 512, seed=0, masked=True)
    rollout = env.rollout(4)
    tempted = rollout["action"] == 4
    assert float(rollout["action_mask"][..., 4].float().mean()) == pytest.approx(0.25, abs=0.03)
    assert rollout["next", "reward"][tempted].unique().tolist() == [1]
    with pytest.raises(ValueError, match="action_mask forbids"):
        env.rollout(1, lambda state: state.set("action", torch.full((512,), 4)))


@pytest.mark.parametrize(("shared", "absent"), list(itertools.product([False, True], repeat=2)))
def test_agent_rewards_add_up_and_skip_absent_agents(shared, absent):
    kinds = {"pickers": "discrete", "movers": "continuous"}
    env = make("probe/TeamCue", 32, seed=0, agents=3, action=kinds, shared=shared, absent=absent)
    assert env.groups["movers"] == ["movers_0", "movers_1", "movers_2"]
    assert mean_return(env.rollout(2, env.expert)) == pytest.approx(1)
    rollout = env.rollout(4)
    rewards = torch.cat([rollout["next", "agent_reward", group] for group in kinds], -1)
    present = torch.cat([rollout["present", group] for group in kinds], -1)
    torch.testing.assert_close(rewards.sum(-1), rollout["next", "reward"])
    assert bool(present.all()) != absent
    assert not rewards[~present].any()
    assert torch.equal(rewards[..., 0], rewards[..., 3]) == shared


@pytest.mark.parametrize("name", ["BitFlip", "PointReach"])
def test_goals_are_reached_by_the_expert_and_hardly_ever_by_chance(name):
    env = make(f"probe/{name}", 256, seed=0)
    expert, random = env.rollout(24, env.expert)["next"], env.rollout(48)["next"]
    assert torch.equal(expert["terminated"], expert["done"])
    assert random["terminated"].sum() / random["done"].sum() < 0.02
    goals = expert["observation", "achieved_goal"], expert["observation", "desired_goal"]
    assert torch.equal(env.compute_reward(*goals, None), expert["reward"])
    assert torch.equal(env.compute_terminated(*goals, None), expert["terminated"])
    np.testing.assert_array_equal(env.compute_reward(*(goal.numpy() for goal in goals), {}), expert["reward"])
    assert not env.compute_reward(goals[0], goals[0], None).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action": "continous"}, "'continuous'"),
        ({"observation": "pixel"}, "'pixels'"),
        ({"action": "continuous", "masked": True}, "takes no mask"),
        ({"delay": -1}, "negative"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        make("probe/Cue", **options)
