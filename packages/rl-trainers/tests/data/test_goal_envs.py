"""Hindsight pays each relabelled step what the env's own `compute_reward` would."""

import numpy as np
import pytest
from gymnasium import spaces
from toy_envs import REPLAY, Counting

from rl_trainers import Callback, RunError, train

BOX, PLACE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3, start=5)


def goal_env(space, compute_reward):
    class Goal(Counting):
        observation_space = spaces.Dict(achieved_goal=space, desired_goal=space)

        def look(self):
            return self.observation_space.sample()

    Goal.compute_reward = staticmethod(compute_reward)
    return Goal


def relabelled(env, out):
    """The rewards of replayed steps, all of which have a new goal."""

    class Watch(Callback):
        def on_update(self, trainer, batch, metrics):
            self.rewards = [*getattr(self, "rewards", []), *batch["next", "reward"].tolist()]

    train(
        "dqn", env=env, hindsight=1.0, n_step=1, out=out, quiet=True, callbacks=[watch := Watch()], **REPLAY
    )
    return set(watch.rewards)


def same(a, b):
    return np.all(a == b, -1)


@pytest.mark.parametrize(
    ("space", "compute_reward", "expected"),
    [
        (BOX, lambda a, b, info: same(a, b) - 1.0, {0, -1}),
        (BOX, lambda a, b, info: 0.0 if np.linalg.norm(a - b) < 1e-6 else -1.0, {0, -1}),
        (BOX, lambda a, b, info: -info["time"] + 0 * same(a, b), {-1, -2, -3, -4}),
        (BOX, lambda a, b, info: [each["cost"] for each in info], {0.5}),
        (BOX, lambda a, b, info: float(info.get("cost", 9) + info.get("absent", 0)), {0.5}),
        (PLACE, lambda a, b, info: np.where(a == b, a, 0), {0, 5, 6, 7}),
        (spaces.Dict(x=BOX, y=PLACE), lambda a, b, info: same(a["x"], b["x"]) * (b["y"] > 4), {0, 1}),
        (spaces.Tuple([BOX, PLACE]), lambda a, b, info: float(same(a[0], b[0])), {0, 1}),
    ],
    ids=["batched", "one pair", "info", "list of infos", "info.get", "Discrete", "Dict", "Tuple"],
)
def test_any_compute_reward_and_any_goal_space(space, compute_reward, expected, tmp_path):
    space.seed(0)
    assert relabelled(goal_env(space, compute_reward), tmp_path) == expected


def test_a_compute_reward_that_always_fails_is_named(tmp_path):
    with pytest.raises(RunError, match="compute_reward: ZeroDivisionError"):
        relabelled(goal_env(BOX, lambda *_: 1 / 0), tmp_path)
