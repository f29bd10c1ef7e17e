"""Simulators in JAX. They are imported in the tests, so that other sessions need not have them."""

import numpy as np
import pytest
import torch

from rl_envs import check_env, make, wrap

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def quick_compilation(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


def test_brax_repeats_the_bare_env_and_its_gradient():
    import brax.envs
    import jax

    bare = brax.envs.create("inverted_pendulum", episode_length=6, backend="spring")
    env = wrap(bare, num_envs=2, seed=0)
    check_env(env, steps=10)

    def run(push):
        return env.seed(0).rollout(3, lambda state: state.set("action", push.expand(2, 1)), grad=True)

    def loss(push):
        return run(push)["next", "observation"][..., 1].sum()

    push = torch.tensor([0.05], requires_grad=True)
    slope = (loss(push + 0.01) - loss(push - 0.01)).item() / 0.02
    assert abs(slope) > 0.01
    assert torch.autograd.grad(loss(push), push)[0].item() == pytest.approx(slope, rel=0.02)

    rollout, base = run(push).detach()[0], bare.unwrapped
    position, velocity = rollout["observation"][0].numpy().reshape(2, 2)
    state = jax.jit(base.reset)(jax.random.PRNGKey(0))
    state = state.replace(pipeline_state=jax.jit(base.pipeline_init)(position, velocity))
    expected = jax.jit(base.step)(state, push.detach().numpy()).obs
    np.testing.assert_allclose(rollout["next", "observation"][0], expected, atol=1e-4)

    still = env.seed(0).rollout(12, lambda state: state.set("action", torch.zeros(2, 1)))
    assert still["next", "truncated"][0].nonzero().flatten().tolist() == [5, 11]


def test_brax_by_id_restarts_fallen_envs_from_new_states():
    rollout = make("brax/inverted_pendulum", 2, seed=0, backend="spring").rollout(60)
    starts = rollout["observation"][rollout["is_init"]]
    assert len(starts.unique(dim=0)) == len(starts) > 2


def test_jumanji_snake_obeys_its_mask_and_counts_its_steps():
    env = make("jumanji/Snake-v1", 3, seed=0, time_limit=7)
    # Snake's own spec forgets the final step.
    with pytest.raises(ValueError, match=r"'step_count'.*outside its spec"):
        check_env(env, steps=10)
    rollout = env.rollout(14)
    assert rollout["action_mask"].gather(-1, rollout["action"][..., None]).all()
    assert rollout["next", "observation", "step_count"].tolist() == [[1, 2, 3, 4, 5, 6, 7] * 2] * 3
    assert rollout["observation", "step_count"][:, 7].tolist() == [0, 0, 0]


@pytest.mark.parametrize("name", ["Knapsack-v1", "Minesweeper-v0", "Cleaner-v0"])
def test_jumanji_passes_check_env(name):
    env = make(f"jumanji/{name}", 2, seed=0)
    check_env(env, steps=10)
    assert env.rollout(110)["next", "done"].any()


def test_gymnax_tells_a_time_out_from_a_fall_and_keeps_the_final_observation():
    rollout = make("gymnax/CartPole-v1", 16, seed=0, max_steps_in_episode=15).rollout(30)
    after = rollout["next"]
    fallen = (after["observation"][..., 2].abs() > 0.2094) | (after["observation"][..., 0].abs() > 2.4)
    assert torch.equal(after["terminated"], fallen)
    assert 0 < fallen.sum() < after["done"].sum()
    assert after["done"][:, :15].any(1).all()
    assert len(rollout["observation"][rollout["is_init"]].unique(dim=0)) == rollout["is_init"].sum()


@pytest.mark.parametrize("name", ["Pendulum-v1", "Breakout-MinAtar", "Catch-bsuite", "FourRooms-misc"])
def test_gymnax_passes_check_env(name):
    check_env(make(f"gymnax/{name}", 2, seed=0), steps=10)


def test_playground_repeats_the_bare_env():
    import jax
    from mujoco_playground import registry

    env = make("playground/CartpoleBalance", 2, seed=0, episode_length=4)
    rollout = env.rollout(8)
    assert rollout["next", "truncated"][0].nonzero().flatten().tolist() == [3, 7]
    bare = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    place, cosine, sine, *speeds = rollout["observation"][0, 0].tolist()
    state = jax.jit(bare.reset)(jax.random.PRNGKey(0))
    start = {"qpos": np.float32([place, np.arctan2(sine, cosine)]), "qvel": np.float32(speeds)}
    state = jax.jit(bare.step)(
        state.replace(data=state.data.replace(**start)), rollout["action"][0, 0].numpy()
    )
    np.testing.assert_allclose(rollout["next", "observation"][0, 0], state.obs, atol=1e-4)
    assert rollout["next", "reward"][0, 0].item() == pytest.approx(float(state.reward), abs=1e-4)
