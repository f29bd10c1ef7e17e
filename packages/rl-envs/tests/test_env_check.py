from dataclasses import replace

import pytest
import torch
from counting_simulators import SPECS, CountingEnv
from walk_env import Total, Walk

from rl_envs import check_env, make
from rl_specs import Bounded, Composite


def faulty(**methods):
    return type("Faulty", (Walk,), methods)()


def changed(**changes):
    def transition(self, state, action):
        result = Walk.transition(self, state, action)
        return {**result, **{key: change(result[key]) for key, change in changes.items()}}

    return faulty(transition=transition)


class SharedBuffer(CountingEnv):
    def _step(self, action, rows):
        return {**super()._step(action, rows), "observation": self._state}


class ResetsAll(Walk):
    def _reset(self, rows):
        return {"observation": super()._reset(torch.arange(self.num_envs))["observation"][rows]}


class OutOfBounds(CountingEnv):
    def __init__(self):
        super().__init__()
        self.specs = replace(SPECS, state=Composite(observation=Bounded(0.0, 5.0, (3,))))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: changed(reward=lambda x: x[:, None]), r"'reward' as torch.float32 \[4, 1\]"),
        (lambda: changed(observation=torch.Tensor.double), "'observation' as torch.float64"),
        (lambda: changed(reward=torch.log), "'reward' is NaN"),
        (lambda: changed(observation=lambda x: x + torch.rand(len(x), 1)), "one seed differ"),
        (
            lambda: faulty(
                initial=lambda self, n: {"observation": Walk.initial(self, 1)["start"].repeat(n, 1)}
            ),
            "all envs get the same",
        ),
        (lambda: faulty(_load=lambda self, saved: None), "After load_state_dict"),
        (SharedBuffer, "'observation' was changed in place"),
        (ResetsAll, "Resetting env 0 changed"),
        (OutOfBounds, r"'observation' is outside its spec after a step. Value 6.0"),
    ],
)
def test_check_env_explains_each_fault(build, message):
    with pytest.raises(ValueError, match=message):
        check_env(build(), steps=20)


@pytest.mark.parametrize("id", [Walk, "CartPole-v1", "Taxi-v4", "Blackjack-v1"])
def test_check_env_passes_sound_envs_and_leaves_their_statistics(id):
    env = make(id, 3, transforms=[Total()])
    check_env(env, steps=30)
    assert env.training
    assert env.statistics() == {"0.steps": 0}
    assert env.rollout(1)["is_init"].all()
