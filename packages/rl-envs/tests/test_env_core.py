import json

import gymnasium
import numpy as np
import pytest
import torch
from counting_simulators import CountingEnv, CountingGym
from tensordict import TensorDict
from walk_env import Total, Walk, same

from rl_envs import Transform, make, wrap


def counting_policy(env):
    def policy(state):
        memory = state.setdefault("memory", torch.zeros(env.num_envs))
        state["next", "memory"] = memory + 1
        return state.set("action", env.action_spec.zero((env.num_envs,)))

    return policy


def through_json(state):
    """What the trainer does to a state: all but tensors must survive JSON."""
    tensors = []

    def keep(tensor):
        assert isinstance(tensor, torch.Tensor), type(tensor)
        tensors.append(tensor.clone())
        return {"$": len(tensors) - 1}

    text = json.dumps(state, default=keep, allow_nan=False)
    return json.loads(text, object_hook=lambda item: tensors[item["$"]] if "$" in item else item)


def test_env_zero_repeats_the_bare_simulator():
    rollout = make("CartPole-v1", num_envs=2, seed=7).rollout(60)[0]
    bare = gymnasium.make("CartPole-v1")
    observation, _ = bare.reset(seed=7)
    for step in rollout:
        np.testing.assert_array_equal(step["observation"], observation)
        observation, _, terminated, _, _ = bare.step(int(step["action"]))
        np.testing.assert_array_equal(step["next", "observation"], observation)
        assert step["next", "terminated"] == terminated
        if terminated:
            observation, _ = bare.reset()
    assert rollout["next", "done"].sum() >= 2


@pytest.mark.parametrize("id", ["CartPole-v1", Walk])
def test_neighbouring_seeds_give_distinct_streams_that_repeat(id):
    runs = [make(id, num_envs=3, seed=seed).rollout(30) for seed in (0, 1, 0)]
    assert same(runs[0], runs[2])
    for key in ("observation", "action"):
        assert len(torch.cat(runs[:2])[key].flatten(1).unique(dim=0)) == 6
    assert len(torch.cat(runs[:2])["observation"][:, 0].unique(dim=0)) == 6


def test_unseeded_envs_differ_and_leave_the_global_generator_alone():
    before = torch.get_rng_state()
    first, second = (make(Walk, 2).rollout(3) for _ in range(2))
    assert not (first["action"] == second["action"]).any()
    assert torch.equal(before, torch.get_rng_state())


def test_rollout_lengths_do_not_change_the_stream():
    whole, parts = (make("Pendulum-v1", num_envs=2, seed=0) for _ in range(2))
    assert same(whole.rollout(300), torch.cat([parts.rollout(steps) for steps in (1, 254, 2, 43)], 1))


@pytest.mark.parametrize("transforms", [(), (Total,)])
@pytest.mark.parametrize(
    "id",
    [
        *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCarContinuous-v0"),
        *(
            "Taxi-v4",
            "Blackjack-v1",
            "FrozenLake-v1",
            "Hopper-v5",
            "Ant-v5",
            "Humanoid-v5",
            "Reacher-v5",
            Walk,
        ),
    ],
)
def test_saving_and_loading_gives_the_same_bits(id, transforms):
    options = {"max_episode_steps": 30} if isinstance(id, str) else {}
    first, second = (
        make(id, 2, seed=seed, transforms=[t() for t in transforms], **options) for seed in (0, 1)
    )
    assert first.restorable
    first.rollout(20)
    saved = first.state_dict()
    expected = first.rollout(45)
    second.load_state_dict(through_json(saved))
    assert same(second.rollout(45), expected)
    assert second.statistics() == first.statistics()


def test_carried_entries_cross_episodes_calls_and_saves():
    first, second = make("CartPole-v1", seed=0), make("CartPole-v1")
    rollout = first.rollout(15, counting_policy(first))
    assert rollout["next", "done"].any()
    assert rollout["memory"][0].tolist() == list(range(15))
    assert rollout["next", "memory"][0].tolist() == list(range(1, 16))
    second.load_state_dict(through_json(first.state_dict()))
    assert second.rollout(2, counting_policy(second))["memory"].tolist() == [[15, 16]]
    assert "memory" not in second.rollout(2)
    assert "memory" not in first.reset()


def test_a_simulator_that_cannot_be_saved_starts_new_repeatable_episodes():
    def build():
        return wrap(
            gymnasium.wrappers.ClipAction(gymnasium.make("Pendulum-v1")), seed=0, transforms=[Total()]
        )

    env = build()
    assert not env.restorable
    start = env.rollout(5)
    saved, resumed = through_json(env.state_dict()), []
    for other in (build(), build()):
        other.load_state_dict(saved)
        assert other.statistics() == {"0.steps": 5}
        resumed.append(other.rollout(5))
    assert same(*resumed)
    assert resumed[0]["is_init"][0, 0]
    assert not torch.equal(resumed[0]["observation"][0, 0], start["observation"][0, 0])


@pytest.mark.parametrize(
    ("other", "message"),
    [(("CartPole-v1", 2), "num_envs"), (("Pendulum-v1", 1), r"'observation' as torch.float32 \[1, 3\]")],
)
def test_a_foreign_state_is_refused_and_nothing_changes(other, message):
    env, twin, foreign = make("CartPole-v1", seed=0), make("CartPole-v1", seed=0), make(*other)
    for each in (env, twin, foreign):
        each.rollout(3)
    with pytest.raises(ValueError, match=message):
        env.load_state_dict(foreign.state_dict())
    assert same(env.rollout(30), twin.rollout(30))


def test_one_transform_serves_two_envs_with_shared_statistics_and_separate_memory():
    total = Total()
    training, evaluation = CountingEnv().append(total), CountingEnv().append(total).eval()
    rollouts = [
        env.rollout(2, lambda s: s.set("action", torch.ones(3).long())) for env in [training, evaluation] * 2
    ]
    assert [rollout["next", "total"][2].tolist() for rollout in rollouts] == [[1, 2], [1, 2], [3, 1], [3, 1]]
    other = CountingEnv(1).append(Total())
    other.load_statistics(evaluation.statistics())
    assert other.statistics() == {"0.steps": 12}
    with pytest.raises(ValueError, match="transforms keep"):
        other.load_statistics({})


def test_a_transform_maps_a_stored_batch_as_it_maps_the_env():
    class Double(Transform):
        def observe(self, data):
            return {**data, "observation": 2 * data["observation"]}

    raw = make(Walk, seed=0).rollout(7)
    before = raw.clone()
    assert same(Double()(raw), make(Walk, seed=0, transforms=[Double()]).rollout(7))
    assert same(raw, before)


def test_gradients_stop_at_resets_and_at_the_start_of_a_rollout():
    env, push = make(Walk, 1, max_steps=3), torch.zeros(1, requires_grad=True)
    gradients = []
    for _ in range(2):
        rollout = env.rollout(4, lambda state: state.set("action", push.expand(1, 1)), grad=True)
        gradients.append(torch.autograd.grad(rollout["next", "reward"].sum(), push)[0].item())
    assert gradients == [1 + 2 + 3 + 1, 1 + 2 + 1 + 2]
    assert not env.rollout(2, lambda state: state.set("action", push + torch.zeros(1, 1))).requires_grad


@pytest.mark.parametrize("steps", [1, 3])
def test_a_policy_may_reuse_its_output_and_replace_the_observation(steps):
    action = torch.zeros(3, dtype=torch.long)

    def policy(state):
        return TensorDict(action=action.add_(1).remainder_(3), observation=torch.zeros(3, 9), batch_size=[3])

    env = CountingEnv()
    rollout = torch.cat([env.rollout(steps, policy) for _ in range(3 // steps)], 1)
    assert rollout["action"][0].tolist() == [1, 2, 0]
    assert rollout["observation"][0, :, 2].tolist() == [0, 1, 2]


def test_a_simulator_that_clips_in_place_does_not_change_the_recorded_action():
    class Clipping(gymnasium.ActionWrapper):
        def action(self, action):
            return np.clip(action, -0.1, 0.1, out=action)

    assert wrap(Clipping(gymnasium.make("Pendulum-v1")), seed=0).rollout(20)["action"].abs().max() > 1


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda state: state, "No 'action'"),
        (lambda state: torch.zeros(3), "must return a TensorDict"),
        (
            lambda state: state.set("action", torch.zeros(3, 1).long()),
            r"integers \[3, 1\], but .* integers \[3\]",
        ),
        (lambda state: state.set("action", torch.zeros(3)), r"floats \[3\], but"),
        (
            lambda s: s.set("action", torch.zeros(3).long()).set(str(s["is_init"][0]), torch.ones(3)),
            "same keys",
        ),
    ],
)
def test_a_faulty_policy_is_explained(policy, message):
    with pytest.raises((ValueError, TypeError), match=message):
        CountingEnv().rollout(3, policy)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: make("CartPol-v1"), "nearest are 'CartPole-v1'"),
        (lambda: make("CartPole-v9"), "'CartPole-v1'"),
        (lambda: make("native/CartPole"), "'native/CartPole-v1'"),
        (lambda: make("natve/CartPole-v1"), "prefixes are native"),
        (lambda: make("no_such_package:Env-v0"), "pip install no-such-package"),
        (lambda: make("CartPole-v1", 0), "at least 1"),
        (lambda: make("CartPole-v1", 2, workers=3), "between 0 and num_envs"),
        (lambda: make("CartPole-v1", seed=-1), "negative"),
        (lambda: make("CartPole-v1", transforms=[Total]), "instance of Transform"),
        (lambda: make("CartPole-v1", info_keys=["speed"]), "Unknown info field 'speed'"),
        (lambda: make(["CartPole-v1", "Pendulum-v1"]), "differ too much in 'action'"),
        (lambda: make([Walk, "Pendulum-v1"]), "own batching"),
        (lambda: make(CountingGym()), "See wrap"),
        (lambda: wrap("CartPole-v1"), "use make"),
        (lambda: make("CartPole-v1").rollout(0), "at least 1"),
        (lambda: make("CartPole-v1").step(TensorDict()), "reset"),
        (lambda: make("CartPole-v1").call("state", rows=[1]), "between 0 and 0"),
    ],
)
def test_bad_input_is_explained(action, message):
    with pytest.raises(Exception, match=message):
        action()


def test_a_closed_env_refuses_work():
    with make("CartPole-v1") as env:
        env.close()
    with pytest.raises(RuntimeError, match="closed"):
        env.rollout(1)


def test_calls_reach_each_simulator_through_its_wrappers():
    env = wrap([gymnasium.wrappers.TimeLimit(CountingGym(index), 9) for index in range(3)])
    assert env.call("plus", 10) == [10, 11, 12]
    assert env.call("plus", number=1, rows=[2, 0]) == [3, 1]
    assert env.call("_max_episode_steps", rows=[1]) == [9]
