"""Transforms that count, recall, tokenize and delegate."""

import gymnasium
import pytest
import torch
from transform_cases import Counting, always

from rl_envs import check_env, make
from rl_envs import transforms as T
from rl_specs import Categorical


def test_each_episode_draws_its_own_limit_in_training_only():
    env = Counting(T.StepLimit(5, shortest=2), lengths=[99] * 4)
    after = env.rollout(100)["next"]
    assert set(after["observation"][after["truncated"]][:, 2].tolist()) == {2, 3, 4, 5}
    env.eval().reset()
    assert env.rollout(10)["next", "truncated"].nonzero()[:, 1].unique().tolist() == [4, 9]


def test_episodes_are_counted_for_each_env():
    rollout = Counting(T.EpisodeCount(), lengths=(2, 3)).rollout(6)
    assert (
        rollout["episode"].tolist()
        == rollout["next", "episode"].tolist()
        == [[0, 0, 1, 1, 2, 2], [0, 0, 0, 1, 1, 1]]
    )


def test_the_last_action_is_observed_and_forgotten_at_a_reset():
    check_env(make("native/CartPole-v1", transforms=[T.LastAction()]))
    rollout = Counting(T.LastAction(), lengths=(2,)).rollout(3, always([1.0, 3.0]))[0]
    assert rollout["observation", "last_action"].tolist() == [[0, 0], [1, 3], [0, 0]]
    assert rollout["next", "observation", "last_action"].tolist() == [[1, 3]] * 3
    assert rollout["observation", "value"][:, 2].tolist() == [0, 1, 0]


def test_a_hash_decodes_to_what_gave_it():
    rollout = Counting(hashing := T.Hash(remember=True)).rollout(5)
    assert torch.equal(*hashing.decode(rollout["hash"]), rollout["observation"])
    with pytest.raises(ValueError, match="seen nothing"):
        hashing.decode(torch.tensor(7))
    with pytest.raises(ValueError, match="remember=True"):
        T.Hash().decode(rollout["hash"])


class Talking(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(said=gymnasium.spaces.Text(12, charset="abc "))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"said": "a cc"}, {}

    def step(self, action):
        return {"said": "a b c b a"}, 0.0, False, False, {}


class Words(list):
    def encode(self, text):
        return [self.index(word) for word in text.split()]


def test_text_becomes_tokens_with_a_mask():
    tokenize = T.Tokenize(Words(["a", "b", "c", "cc"]), 3, ("observation", "said"))
    check_env(env := make(Talking, transforms=[tokenize]))
    said = env.seed(0).rollout(2)["observation", "said"][0]
    assert said["tokens"].tolist() == [[0, 3, 0], [0, 1, 2]]
    assert said["mask"].tolist() == [[True, True, False], [True] * 3]


def test_the_chosen_skill_acts_for_its_steps_on_each_new_state():
    def counting(state):
        return state.set("action", state["observation"][:, 2].long() + 1)

    env = Counting(T.Skills([always(0), counting], 3), lengths=(5, 5), action=Categorical(9))
    after = env.rollout(2, lambda state: state.set("action", torch.arange(2)))["next"]
    assert env.action_spec == Categorical(2)
    assert after["taken"].tolist() == [[0, 0], [3, 5]]
    assert after["reward"].tolist() == [[1 + 2 + 3, 4 + 5]] * 2
