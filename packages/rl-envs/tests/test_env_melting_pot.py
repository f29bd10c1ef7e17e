"""Melting Pot's own source on dmlab2d: `nox -s meltingpot`."""

import sys
from importlib.util import find_spec
from unittest import mock

import pytest

from rl_envs import wrap

pytestmark = pytest.mark.heavy


def test_players_see_only_what_scenarios_permit_and_the_map_is_shared(monkeypatch):
    if not find_spec("tensorflow"):  # Only its bots need that.
        monkeypatch.setitem(sys.modules, "tensorflow", mock.MagicMock())
    from meltingpot import substrate

    built = substrate.build("clean_up", roles=["default"] * 3)
    assert {"WORLD.RGB", "NUM_OTHERS_WHO_CLEANED_THIS_STEP"} & built.observation_spec()[0].keys()
    with wrap(built, global_state=True) as env:
        rollout = env.rollout(5)
    seen = rollout["observation", "player"]
    assert list(env.observation_spec["player"]) == ["COLLECTIVE_REWARD", "READY_TO_SHOOT", "RGB"]
    assert seen["RGB"].shape == (1, 5, 3, 88, 88, 3)
    assert seen["RGB"].any()
    assert rollout["global_state"].shape == (1, 5, 168, 240, 3)
