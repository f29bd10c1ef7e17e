"""ALE, EnvPool and dm_control. They are imported in the tests, so that other sessions need not have them."""

import os

import gymnasium
import numpy as np
import pytest
import torch

from rl_envs import check_env, make, wrap

pytestmark = pytest.mark.heavy
close = np.testing.assert_allclose


@pytest.fixture(autouse=True)
def software_rendering(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", os.environ.get("MUJOCO_GL", "osmesa"))


def constant(*action):
    return lambda state: state.set("action", torch.tensor(action))


def test_ale_repeats_the_bare_game_and_saves_with_sticky_actions():
    env = make("ALE/Breakout-v5", seed=0, info_keys=["lives"])
    rollout, bare = env.rollout(250)[0], gymnasium.make("ALE/Breakout-v5")
    bare.reset(seed=0)
    for step in rollout:
        frame, reward, terminated, _, info = bare.step(int(step["action"]))
        assert np.array_equal(step["next", "observation"], frame)
        assert (step["next", "reward"], step["next", "info", "lives"]) == (reward, info["lives"])
        if terminated:
            bare.reset()
    assert rollout["next", "terminated"].any()
    other = make("ALE/Breakout-v5", seed=1, info_keys=["lives"])
    for _ in range(20):
        other.load_state_dict(env.state_dict())
        assert (other.rollout(12) == env.rollout(12)).all()


def test_ales_vector_env_gives_the_same_episodes_in_both_modes():
    from ale_py.vector_env import AtariVectorEnv

    options = {"episodic_life": True, "use_fire_reset": True}
    # Both exist before either is wrapped, as they share `metadata`.
    pair = [
        AtariVectorEnv("breakout", 3, autoreset_mode=mode, **options) for mode in ("NextStep", "SameStep")
    ]
    first, second = (wrap(each, seed=0).rollout(120) for each in pair)
    assert (first == second).all()
    done = first["next", "done"]
    assert (done.any(0) & ~done.all(0)).any()
    # A true successor, also a final one, continues the stack of frames.
    assert torch.equal(first["observation"][:, :, 1:], first["next", "observation"][:, :, :-1])


@pytest.mark.parametrize("name", ["CartPole-v1", "Hopper-v5", "CartpoleSwingup-v1", "CoinrunEasy-v0"])
def test_envpool_passes_check_env(name):
    with make(f"envpool/{name}", 2) as env:
        check_env(env, steps=20)
        assert env.rollout(3).batch_size == (2, 3)


def test_envpool_places_partial_resets_and_is_seeded():
    import envpool

    pool = envpool.make("CartPole-v1", "gymnasium", num_envs=3, batch_size=2)
    runs = [
        wrap(pool, seed=0).rollout(80),
        *(make("envpool/CartPole-v1", 3, seed=s).rollout(80) for s in (0, 1)),
    ]
    assert (runs[0] == runs[1]).all()
    assert len(torch.cat(runs)["observation"][:, 0].unique(dim=0)) == 6
    before, after = runs[0]["observation"], runs[0]["next", "observation"]
    close(after[..., 0], before[..., 0] + 0.02 * before[..., 1], atol=1e-6)
    assert before[runs[0]["is_init"]].abs().max() <= 0.05
    assert runs[0]["next", "done"].sum() > 3
    assert runs[0]["next", "reward"].eq(1).all()


@pytest.mark.parametrize(("slack", "flags"), [(-1, [False, True]), (0, [True, True]), (1, [True, False])])
def test_envpool_keeps_a_termination_on_the_last_allowed_step(slack, flags):
    fall = (
        make("envpool/CartPole-v1", seed=0).rollout(20, constant(1))["next", "done"][0].tolist().index(True)
    )
    env = make("envpool/CartPole-v1", seed=0, max_episode_steps=fall + 1 + slack)
    last = env.rollout(fall + 1 + min(slack, 0), constant(1))["next"][0, -1]
    assert [last["terminated"], last["truncated"]] == flags


def test_envpool_atari_goes_on_through_episodes():
    rollout = make("envpool/Pong-v5", 2, seed=0, max_episode_steps=10).rollout(25)
    assert rollout["next", "truncated"][0].nonzero().flatten().tolist() == [9, 19]
    assert torch.equal(rollout["observation"][:, :, 1:], rollout["next", "observation"][:, :, :-1])


def test_procgen_levels_end_and_differ():
    rollout = make("envpool/BigfishEasy-v0", 2, seed=0).rollout(300)
    starts = rollout["observation"][rollout["is_init"]]
    assert starts.shape[1:] == (3, 64, 64)
    assert len(starts.unique(dim=0)) == len(starts) > 2


def test_dm_control_repeats_the_bare_task_and_its_time_limit_truncates():
    from dm_control import suite

    env = make("dm_control/reacher-easy", 2, seed=3, time_limit=0.1)
    rollout = env.rollout(10)[0]
    bare = suite.load("reacher", "easy", {"random": 3, "time_limit": 0.1})
    for step in rollout:
        if step["is_init"]:
            bare.reset()
        for key, value in bare.step(step["action"].numpy()).observation.items():
            close(step["next", "observation", key], value, rtol=1e-6)
    assert rollout["next", "truncated"].nonzero().flatten().tolist() == [4, 9]
    assert not rollout["next", "terminated"].any()
    check_env(env, steps=10)


@pytest.mark.parametrize("name", ["reacher-easy", "walker-walk", "cartpole-swingup", "finger-turn_easy"])
def test_dm_control_goes_on_from_a_save_in_another_instance(name):
    first, second = (make(f"dm_control/{name}", seed=seed, time_limit=0.5) for seed in (0, 1))
    first.rollout(57)
    second.load_state_dict(first.state_dict())
    assert (first.rollout(60) == second.rollout(60)).all()


def test_dm_control_pixels_and_rendering():
    env = make("dm_control/cartpole-swingup", seed=0, pixels=True)
    frames = env.rollout(2)["observation", "pixels"]
    assert (frames.shape, frames.dtype) == ((1, 2, 84, 84, 3), torch.uint8)
    assert frames.float().std() > 5
    assert env.render().shape == (1, 240, 320, 3)


def test_dm_control_soccer_is_a_group_of_players():
    from dm_control.locomotion import soccer

    rollout = wrap(soccer.load(team_size=1, time_limit=0.1), seed=0).rollout(5)
    assert rollout["action", "player"].shape == (1, 5, 2, 3)
    assert rollout["next", "truncated"].sum() == 1
