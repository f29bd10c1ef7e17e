"""What an env returns is checked where it comes in, and what is sent to it lies in its space."""

import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_envs
from rl_envs import EnvError, Tracker, WorkerError

ZEROS = np.zeros(3, np.float32)


def toy(step=None, reset=None, seen=None, taken=None, **more):
    class Toy(gymnasium.Env):
        observation_space = seen or spaces.Box(-1, 1, (3,))
        action_space = taken or spaces.Discrete(3)
        got = []  # noqa: RUF012

        def reset(self, *, seed=None, options=None):
            return reset() if reset else (self.observation_space.sample(), {})

        def step(self, action):
            self.got.append(action)
            return step() if step else (self.reset()[0], 0.0, False, False, self.reset()[1])

    return type("Toy", (Toy,), more)


PAIR = spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2))
FAULTS = {
    "four results": (toy(lambda: (ZEROS, 0.0, False, {})), "terminated, truncated"),
    "a bare reset": (toy(reset=lambda: ZEROS), "info"),
    "a shape": (toy(lambda: (ZEROS[:2], 0.0, False, False, {})), r"\(2,\) as observation.*\(3,\)"),
    "two rewards": (toy(lambda: (ZEROS, [1, 2], False, False, {})), "as reward.*one number"),
    "no reward": (toy(lambda: (ZEROS, None, False, False, {})), "None as reward"),
    "a key": (toy(lambda: ({"a": 0}, 0.0, False, False, {}), seen=PAIR), r"\['a'\].*\['a', 'b'\]"),
    "a category": (toy(lambda: (7, 0.0, False, False, {}), seen=spaces.Discrete(3, start=4)), "7.*4 to 6"),
    "a dtype": (
        toy(lambda: ([300], 0, False, False, {}), seen=spaces.Box(0, 255, (1,), np.uint8)),
        "300.*uint8",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gets_one_line_that_names_the_entry(fault):
    env, message = FAULTS[fault]
    with pytest.raises(EnvError, match=message) as caught, rl_envs.make(lambda: env(), 2) as batch:
        batch.rollout(2)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("fault", ["a shape", "two rewards", "a key", "a category", "a dtype"])
def test_a_fault_is_also_named_late_in_a_run(fault):
    faulty, message = FAULTS[fault]
    env = toy(seen=faulty.observation_space)()
    (batch := rl_envs.wrap(env)).rollout(1100)
    env.step = faulty().step
    with pytest.raises(EnvError, match=message):
        batch.rollout(1)


def test_a_worker_passes_the_line_on():
    env, message = FAULTS["a shape"]
    with (
        pytest.raises((EnvError, WorkerError), match=message) as caught,
        rl_envs.make(lambda: env(), workers=1) as batch,
    ):
        batch.rollout(2)
    assert "Traceback" not in str(caught.value)


def test_what_has_one_plain_meaning_is_taken():
    env = toy(lambda: ([[0.5, 0, 1]], np.array([2.0]), np.array([1]), None, None))
    outcome = rl_envs.wrap(env()).rollout(1)["next"][0, 0]
    assert outcome["observation"].tolist() == [0.5, 0, 1]
    assert (outcome["reward"], outcome["terminated"], outcome["truncated"]) == (2, True, False)


@pytest.mark.parametrize(
    "space", [spaces.Box(-0.1, 0.1, (2,), np.float64), spaces.Box(0.3, 0.3 + 1e-12, (1,), np.float64)]
)
def test_an_action_at_a_bound_lies_in_a_float64_space(space):
    env = toy(taken=space)()
    batch = rl_envs.wrap(env)
    for bound in (batch.action_spec.low, batch.action_spec.high):
        batch.rollout(1, lambda state, bound=bound: state.set("action", bound[None]))
    assert all(action in space and action.dtype == np.float64 for action in env.got)


def in_info(mask, name="action_mask"):
    return {"reset": lambda: (ZEROS, {name: mask})}


TWO = spaces.MultiDiscrete([2, 3])
MASKED = {
    "info": (toy(**in_info([0, 1, 0])), 1),
    "a method": (toy(action_masks=lambda self: [False, False, True]), 2),
    "a list of moves": (toy(**in_info([5], "legal_actions"), taken=spaces.Discrete(3, start=4)), 5),
    "a tuple of parts": (toy(**in_info((np.int8([0, 1]), np.int8([0, 0, 1]))), taken=TWO), [1, 2]),
    "parts side by side": (toy(**in_info([1, 0, 0, 1, 0]), taken=TWO), [0, 1]),
    "a dict": (toy(**in_info({"a": np.int8([0, 1]), "b": np.int8([1, 0])}), taken=PAIR), {"a": 1, "b": 0}),
    "the observation": (
        toy(
            reset=lambda: ({"observation": ZEROS, "action_mask": np.int8([0, 0, 1])}, {}),
            seen=spaces.Dict(observation=spaces.Box(-1, 1, (3,)), action_mask=spaces.MultiBinary(3)),
        ),
        2,
    ),
}


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("way", MASKED)
def test_a_mask_is_obeyed_however_it_is_given(way, vector):
    env, only = MASKED[way]
    env.got.clear()
    rl_envs.wrap(gymnasium.vector.SyncVectorEnv([env] * 2) if vector else env()).rollout(20)
    assert len(env.got) >= 20
    for action in env.got:
        np.testing.assert_equal(action, only)


@pytest.mark.parametrize(
    "env",
    [
        toy(**in_info([1, 0])),
        toy(**in_info([1, 0]), taken=spaces.Box(-1, 1, (2,))),
        toy(lambda: (ZEROS, 0.0, False, False, {"action_mask": [1, 0, 0]})),
    ],
    ids=["too short", "for real numbers", "only after a step"],
)
def test_a_mask_that_cannot_be_obeyed_is_refused(env):
    with pytest.raises(EnvError, match="action_mask"):
        rl_envs.wrap(env()).rollout(2)


def test_sequences_are_padded_with_a_mask_and_text_becomes_bytes():
    space = spaces.Dict(items=spaces.Sequence(spaces.Discrete(9)), word=spaces.Text(4))
    env = toy(reset=lambda: ({"items": (7, 8), "word": "ab"}, {}), seen=space)
    seen = rl_envs.wrap(env(), sequence_limit=3).reset()["observation"][0]
    assert (seen["items", "items"].tolist(), seen["items", "mask"].tolist()) == (
        [7, 8, 0],
        [True, True, False],
    )
    assert seen["word"].tolist() == [97, 98, 0, 0]


def test_an_attribute_is_set_under_wrappers_and_a_new_one_is_refused():
    with rl_envs.make("Pendulum-v1", 2, wrappers=[{"TimeLimit": {"max_episode_steps": 3}}]) as env:
        env.set("g", 1.0, rows=[1])
        assert env.call("g") == [10.0, 1.0]
        assert env.rollout(3)["next", "truncated"][0].tolist() == [False, False, True]
        with pytest.raises(EnvError, match="max_speed"):
            env.set("max_sped", 1)


def test_a_tracker_follows_an_entry_across_rollouts():
    times = iter(range(1, 99))

    def step():
        time = next(times)
        return ZEROS, 0.0, time % 3 == 0, False, {"a": {"time": time}}

    env = rl_envs.wrap(toy(step)())
    with Tracker(env, {"a.time": "sum"}) as tracker:
        assert [tracker.take(env.rollout(2)).get("a.time") for _ in range(3)] == [None, [(0, 6)], [(0, 15)]]


def test_a_lender_goes_on_where_it_was():
    lender, twin = (rl_envs.make("CartPole-v1", seed=0) for _ in range(2))
    for env in (lender, twin):
        env.rollout(3)
    with rl_envs.borrow(lender) as borrowed, warnings.catch_warnings(action="error"):
        borrowed.seed(5).rollout(30)
    assert torch.equal(lender.rollout(5)["observation"], twin.rollout(5)["observation"])
