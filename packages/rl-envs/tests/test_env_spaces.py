"""Structured spaces, masks, and different tasks in one batch."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from walk_env import same

from rl_envs import check_env, make, wrap


class Structured(gymnasium.Env):
    """Echoes its action. Categories start at 5, and only the one at the step's parity is legal."""

    action_space = spaces.Tuple(
        [spaces.Discrete(2, start=5), spaces.Dict(push=spaces.Box(-1, 1, (2,), float))]
    )
    observation_space = spaces.Dict(echo=action_space, bits=spaces.MultiBinary(2))

    def reset(self, *, seed=None, options=None):
        return {"echo": (5, {"push": np.zeros(2)}), "bits": np.array([0, 1], np.int8)}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return {"echo": action, "bits": np.array([1, 0], np.int8)}, 0, False, False, {}


@pytest.mark.parametrize(
    "build", [lambda: make(Structured, 2), lambda: wrap(gymnasium.vector.SyncVectorEnv([Structured] * 2))]
)
def test_structured_spaces_are_zero_based_float32_tensors(build):
    env = build()
    check_env(env, steps=10)
    rollout = env.rollout(20)
    assert same(rollout["next", "observation", "echo"], rollout["action"])
    assert set(rollout["action", "0"].flatten().tolist()) == {0, 1}
    assert rollout["action", "1", "push"].dtype == torch.float32


@pytest.mark.parametrize("build", [make, lambda id, count: wrap(gymnasium.make_vec(id, count))])
def test_random_actions_obey_the_mask_from_info(build):
    env = build("Taxi-v4", 2)
    rollout = env.rollout(210)
    assert rollout["action_mask"].gather(-1, rollout["action"][..., None]).all()
    taxi = gymnasium.make("Taxi-v4").unwrapped
    for part in (rollout[0, 190:], rollout[1, 190:]["next"]):
        assert part["action_mask"].tolist() == [
            taxi.action_mask(int(x)).tolist() for x in part["observation"]
        ]


def test_different_tasks_are_padded_masked_and_labelled():
    env = make(["CartPole-v1", "Acrobot-v1"], num_envs=4, seed=0)
    check_env(env, steps=30)
    rollout = env.rollout(40)
    assert rollout["task"][:, 0].tolist() == [0, 1, 0, 1]
    assert rollout["action"].amax(1).tolist() == [1, 2, 1, 2]
    assert rollout["next", "reward"][:, 0].tolist() == [1, -1, 1, -1]
    assert rollout["observation"][..., 4:].any(-1).any(-1).tolist() == [False, True, False, True]


def test_a_narrower_task_gets_its_own_part_of_a_continuous_action():
    mixed = make(["Pendulum-v1", "Reacher-v5"], seed=3)
    rollout = mixed.rollout(5)[0]
    assert mixed.action_spec.high.tolist() == [2, 1]
    actions = iter(rollout["action"][:, None, :1])
    alone = make("Pendulum-v1", seed=3).rollout(5, lambda state: state.set("action", next(actions)))[0]
    assert torch.equal(rollout["next", "observation"][:, :3], alone["next", "observation"])
