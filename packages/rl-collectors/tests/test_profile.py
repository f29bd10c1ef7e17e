import itertools

import pytest

from rl_collectors import profile
from rl_envs import make
from rl_envs import transforms as T


def test_time_goes_to_the_part_that_spent_it(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("rl_collectors.profiling._now", lambda device: now[0])

    def spending(seconds, result):
        now[0] += seconds
        return result

    chain = [T.Scale(2.0), T.Map(lambda x: spending(1, x))]
    env = make("native/Pendulum-v1", 2, transforms=chain)
    step = env._step
    monkeypatch.setattr(env, "_step", lambda *inputs: spending(5, step(*inputs)))
    found = profile(env, lambda state: spending(3, state.set("action", env.action_spec.zero((2,)))), steps=10)
    expected = {"simulator step": 5, "policy": 3, "transform 1, Map": 1}
    assert dict(itertools.islice(found.items(), 3)) == pytest.approx(expected)
    assert sum(found.values()) == pytest.approx(9)
    assert env.transforms == chain
