"""Calls and attributes reach every env, and a new collector goes on from another's counts."""

from functools import partial

import pytest

import rl_envs
from rl_collectors import Collector, EndlessEpisode

PENDULUM = partial(rl_envs.make, "Pendulum-v1", 2)


def test_an_attribute_is_set_before_the_next_call():
    with Collector(PENDULUM, None, frames_per_batch=4) as collector:
        collector.set("g", 2.0)
        collector.set("g", 3.0)
        assert collector.call("g") == [3.0, 3.0]


def test_a_collector_that_starts_later_counts_on_and_plays_other_episodes():
    with Collector(PENDULUM, None, frames_per_batch=4, seed=0) as first:
        with Collector(PENDULUM, None, frames_per_batch=4, seed=0) as later:
            later.start_at(100, policy_version=7)
            batch = next(later)
        assert (later.frames, batch["policy_version"].unique().tolist()) == (104, [7])
        assert not batch["observation"].equal(next(first)["observation"])


def test_whole_episodes_have_a_longest_length():
    options = {"frames_per_batch": 20, "episodes": True, "max_episode_steps": 50}
    with Collector(PENDULUM, None, **options) as collector, pytest.raises(EndlessEpisode, match="50 steps"):
        next(collector)
