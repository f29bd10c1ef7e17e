"""Transforms of observations and rewards."""

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from transform_cases import ALL, Counting, always

from rl_envs import make
from rl_envs import transforms as T
from rl_specs import Bounded, Categorical


def test_goal_rewards():
    goal = torch.tensor([0.0, 4.0, 3.0])
    assert Counting(T.GoalDistance(goal), lengths=(9,)).rollout(6)["next", "reward"][0, 2::3].tolist() == [
        -4,
        -5,
    ]
    gains = Counting(T.GoalDistance(goal, progress=True), lengths=(3,)).rollout(3)["next", "reward"]
    assert float(gains.sum()) == pytest.approx(5 - 4)
    keyed = T.GoalDistance(("observation", "desired_goal"), ("observation", "achieved_goal"), progress=True)
    env = make("probe/PointReach", 8, seed=0, transforms=[keyed])
    assert (env.rollout(5, env.expert)["next", "reward"] > 0).all()


def test_kl_penalty_is_the_scaled_log_ratio():
    penalty = T.KLPenalty(lambda state: -3 * state["action"].float(), coef=0.5)
    env, policy = Counting(penalty, action=Categorical(2)), always(1, log_prob=-1.0)
    after = env.rollout(2, policy)["next"]
    assert (after["kl"][0].tolist(), after["reward"][0].tolist()) == ([2, 2], [0, 1])
    assert (penalty(Counting(action=Categorical(2)).rollout(2, policy))["next"] == after).all()
    with pytest.raises(ValueError, match="log_prob"):
        env.rollout(1)


@pytest.mark.parametrize("name", ["sign", "clip-reward", "normalize-reward"])
def test_evaluation_sees_raw_rewards(name):
    assert Counting(ALL[name]()).rollout(4)["next", "reward"].tolist() != [[1, 2, 3, 4]] * 2
    assert Counting(ALL[name]()).eval().rollout(4)["next", "reward"].tolist() == [[1, 2, 3, 4]] * 2


def test_normalised_values_use_all_observations_so_far():
    rollout, raw = Counting(T.Normalize()).rollout(7), Counting().rollout(7)
    seen = torch.cat([raw["next", "observation"].reshape(-1, 3), raw["observation"][raw["is_init"]]])
    expected = (raw["next", "observation"][:, -1] - seen.mean(0)) / seen.std(0, correction=0)
    torch.testing.assert_close(rollout["next", "observation"][:, -1], expected, rtol=1e-4, atol=1e-4)


def test_a_loaded_normaliser_is_frozen_in_evaluation():
    trained = Counting(T.Scale(1, 100), T.Normalize(clip=1000))
    trained.rollout(20)
    saved = trained.statistics()
    evaluated = Counting(T.Scale(0), T.Normalize(clip=1000), lengths=(5,)).eval()
    evaluated.load_statistics(saved)
    expected = trained.transforms[1](TensorDict(observation=torch.zeros(1, 3), batch_size=[1]))["observation"]
    assert (evaluated.rollout(12)["observation"] == expected).all()
    assert (expected < -40).all()
    assert all(torch.equal(value, saved[key]) for key, value in evaluated.statistics().items())


def test_statistics_of_workers_add_up_to_those_of_one_shared_transform():
    shared, total = [T.Normalize(), T.NormalizeReward()], {}
    for lengths in ((3,), (4, 7)):
        together, alone = (
            Counting(*shared, lengths=lengths),
            Counting(T.Normalize(), T.NormalizeReward(), lengths=lengths),
        )
        together.rollout(9), alone.rollout(9)
        total = {key: total.get(key, 0) + value for key, value in alone.statistics().items()}
    torch.testing.assert_close(total, together.statistics())


def test_a_normaliser_fitted_on_a_dataset_keeps_precision_far_from_zero():
    data = TensorDict(
        observation={"x": 1e5 + torch.randn(100, 50, 2), "id": torch.ones(100, 50).long()},
        batch_size=[100, 50],
    )
    result = T.Normalize().fit(data)(data)["observation"]
    assert (float(result["x"].mean()), float(result["x"].std())) == pytest.approx((0, 1), abs=1e-3)
    assert (result["id"] == 1).all()


def test_rewards_are_scaled_by_the_deviation_of_the_discounted_return():
    rewards = Counting(T.NormalizeReward(gamma=0.5), lengths=(3,)).rollout(5)["next", "reward"]
    assert float(rewards[0, 4]) == pytest.approx(2 / np.std([1, 2.5, 4.25, 1, 2.5]), rel=1e-4)


def test_a_weighted_sum_scalarises_vector_rewards():
    batch = TensorDict({"next": {"reward": torch.tensor([[1.0, 2.0], [3.0, 4.0]])}}, [2])
    assert T.WeightedSum([10, 1])(batch)["next", "reward"].tolist() == [12, 34]


def test_a_tuple_observation_becomes_one_bounded_vector():
    env = make("Blackjack-v1", seed=3, transforms=[T.Concatenate(), T.Cast(torch.float32)])
    assert env.observation_spec == Bounded(0, [31, 10, 1])
    assert env.reset()["observation"][0].tolist() == list(gymnasium.make("Blackjack-v1").reset(seed=3)[0])


def test_hashes_are_equal_just_for_equal_values():
    values = Categorical(3, (8,)).enumerate().float()
    hashes = T.Hash()(TensorDict(observation=torch.cat([values, -torch.zeros(1, 8)]), batch_size=[6562]))[
        "hash"
    ]
    assert len(hashes.unique()) == 6561
    assert hashes[0] == hashes[-1]
    # One byte of 1 gives SplitMix64's first output for the seed 0.
    one = T.Hash()(TensorDict(observation=torch.ones(1, dtype=torch.uint8), batch_size=[1]))["hash"]
    assert int(one) % 2**64 == 0xE220A8397B1DCDAF


def test_the_first_value_that_is_not_finite_is_named():
    with pytest.raises(ValueError, match=r"'action' holds nan at \[0, 1\]"):
        Counting(T.CheckFinite()).rollout(1, always([0, torch.nan]))
    with pytest.raises(ValueError, match=r"\('info', 'lives'\) holds inf"):
        Counting(T.Map(lambda lives: 1 / (lives - 8), key="info"), T.CheckFinite()).rollout(3)
