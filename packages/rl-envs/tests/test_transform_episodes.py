"""Transforms that remember, retime or measure an episode."""

import pytest
import torch
from transform_cases import ALL, Counting, always, steps

from rl_envs import transforms as T
from rl_specs import Categorical


def test_stacks_restart_with_each_episode_and_the_final_one_is_true():
    rollout = Counting(T.FrameStack(3), lengths=(2, 3)).rollout(4)
    assert steps(rollout["observation"][0]) == [[0, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 1]]
    assert steps(rollout["next", "observation"][1]) == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 1]]
    assert rollout["observation"][0, 2, :, 1].tolist() == [1, 1, 1]


def test_max_pool_forgets_the_last_episode():
    rollout = Counting(T.Scale([1, 1, -1]), T.MaxPool(2), lengths=(3,)).rollout(4)
    assert steps(rollout["next", "observation"]) == [[0, -1, -2, 0]]


def test_three_episodes_of_three_steps_each_return_three():
    after = Counting(T.Sign(), T.EpisodeStatistics(), lengths=(3, 9)).rollout(9)["next"]
    assert after["episode_return"][after["done"]].tolist() == [3, 3, 3, 9]
    assert after["episode_length"][after["done"]].tolist() == [3, 3, 3, 9]


def test_the_policy_sees_a_transformed_first_observation_in_every_episode():
    rollout = Counting(T.Scale(1, 7)).rollout(12)
    assert steps(rollout["observation"][rollout["is_init"]]) == [7] * 5


def test_a_step_limit_truncates_and_keeps_a_termination():
    after = Counting(T.StepLimit(4)).rollout(4)["next"]
    assert after["truncated"].tolist() == [[False, False, False, True]] * 2
    assert after["terminated"][:, 3].tolist() == [True, False]


def test_repeats_add_rewards_and_stop_at_the_end():
    after = Counting(T.Repeat(3)).rollout(3)["next"]
    assert after["reward"].tolist() == [[6, 4, 6], [6, 15, 6]]
    assert steps(after["observation"]) == [[3, 4, 3], [3, 6, 3]]


def test_a_repeat_keeps_the_flag_of_an_agent_that_left_midway():
    leaves = T.Map(lambda reward: reward[:, None] == torch.tensor([2, 5]), "reward", "agent_terminated")
    after = Counting(leaves, T.Repeat(3), lengths=(6,)).rollout(2)["next"]
    assert after["agent_terminated"][0].tolist() == [[True, False], [False, True]]


def test_a_chunk_is_played_in_order():
    env = Counting(T.Chunk(3), action=Categorical(9))
    assert env.action_spec == Categorical(9, (3,))
    assert env.rollout(2, always([5, 6, 7]))["next", "taken"].tolist() == [[7, 5], [7, 7]]


def test_skipped_envs_stand_still():
    after = Counting(
        T.Skip(lambda state: state["observation"][:, 0] + state["observation"][:, 2] == 2)
    ).rollout(3)["next"]
    assert steps(after["observation"]) == [[1, 2, 2], [1, 1, 1]]
    assert after["reward"].tolist() == [[1, 2, 0], [1, 0, 0]]


def test_noop_starts_vary_by_env_and_never_begin_with_an_ended_episode():
    state = Counting(T.NoopStart(5), lengths=[4] * 100 + [9] * 100).reset()
    assert set(steps(state["observation"][:100])) == {1, 2, 3}
    assert set(steps(state["observation"][100:])) == {1, 2, 3, 4, 5}
    with pytest.raises(RuntimeError, match="ended within the opening"):
        Counting(T.NoopStart(2), lengths=(1,)).reset()


def test_a_lost_life_ends_the_episode_but_not_the_game():
    env = Counting(T.EndOfLife(), lengths=(5,))
    rollout = env.rollout(7)[0]
    assert steps(rollout["observation"]) == [0, 1, 2, 3, 4, 0, 1]
    assert rollout["next", "terminated"].int().tolist() == [0, 1, 0, 1, 1, 0, 1]
    assert rollout["next", "game_over"].int().tolist() == [0, 0, 0, 0, 1, 0, 0]
    assert steps(env.eval().reset()["observation"]) == [0]
    assert env.rollout(5)["next", "done"].int().tolist() == [[0, 0, 0, 0, 1]]


def test_timing_tells_the_step_from_the_wait(monkeypatch):
    clock = [0.0]

    def spend(seconds, value):
        clock[0] += seconds
        return value

    monkeypatch.setattr(T.episodes.time, "perf_counter", lambda: clock[0])
    env = Counting(T.Map(lambda value: spend(2, value)), T.Timing())
    after = env.rollout(6, lambda state: spend(5, always([0.0, 0.0])(state)))["next"]
    assert (after["step_seconds"].unique().tolist(), after["wait_seconds"].unique().tolist()) == ([2], [5])


def test_target_return_counts_down_and_restarts():
    rollout = Counting(T.TargetReturn(10), lengths=(3,)).rollout(4)
    assert rollout["target_return"].tolist() == [[10, 9, 7, 10]]
    assert rollout["next", "target_return"].tolist() == [[9, 7, 4, 9]]


def test_a_drawn_default_lasts_for_one_episode():
    skill = Counting(ALL["skill"](), lengths=(3,)).rollout(9)["skill"].reshape(3, 3)
    assert (skill == skill[:, :1]).all()
    assert len(skill.unique()) == 3
