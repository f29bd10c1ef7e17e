import gymnasium
import numpy as np
import pytest
from counting_simulators import CountingEnv
from gymnasium.utils.env_checker import check_env

import rl_envs
from rl_envs import make, to_gymnasium


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized|not having a spec)")
@pytest.mark.parametrize(
    "id", ["native/CartPole-v1", "native/Pendulum-v1", "Blackjack-v1", "Taxi-v4", "Hopper-v5"]
)
def test_exported_envs_pass_the_gymnasium_checker(id):
    exported = to_gymnasium(make(id))
    check_env(exported)
    assert exported.reset(seed=0)[0] in exported.observation_space


def test_an_exported_env_repeats_the_original_across_episodes_and_renders():
    bare = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    exported = to_gymnasium(make("CartPole-v1", render_mode="rgb_array"), render_mode="rgb_array")
    for seed in (3, None, None):
        np.testing.assert_array_equal(exported.reset(seed=seed)[0], bare.reset(seed=seed)[0])
        np.testing.assert_array_equal(exported.render(), bare.render())
        ended = False
        while not ended:
            expected = bare.step(1)
            np.testing.assert_equal(exported.step(1), expected)
            ended = expected[2]


def test_gymnasium_vector_wrappers_read_an_exported_batch():
    exported = to_gymnasium(CountingEnv())
    exported.reset()
    *_, (observation, _, terminated, _, info) = [exported.step(np.ones(3, int)) for _ in range(3)]
    assert terminated.tolist() == info["_final_obs"].tolist() == [False, False, True]
    assert (info["final_obs"][2].tolist(), observation[2].tolist()) == ([2, 0, 3], [2, 1, 0])
    counted = gymnasium.wrappers.vector.RecordEpisodeStatistics(to_gymnasium(CountingEnv()))
    counted.reset()
    for _ in range(4):
        counted.step(np.ones(3, int))
    assert list(counted.return_queue) == [3, 4]


def test_a_mask_is_exported_as_gymnasium_samples_with_it():
    exported = to_gymnasium(make("Taxi-v4"))
    mask = exported.reset(seed=0)[1]["action_mask"]
    assert all(mask[exported.action_space.sample(mask)] for _ in range(20))


def test_a_batch_is_not_exported_as_one_env():
    with pytest.raises(ValueError, match="this batch has 3"):
        to_gymnasium(CountingEnv(), vector=False)


def test_a_registered_env_is_made_by_gymnasium(monkeypatch):
    monkeypatch.setattr("gymnasium.envs.registration.registry", {})
    rl_envs.register("Ours/Cue-v0", "probe/Cue", delay=2)
    env, lengths = gymnasium.make("Ours/Cue-v0"), 1
    env.reset(seed=0)
    while not env.step(env.action_space.sample())[2]:
        lengths += 1
    assert lengths == 3
    assert gymnasium.make_vec("Ours/Cue-v0", 5, delay=1).unwrapped.num_envs == 5
