"""Who collects when, tested on a backend whose workers answer at chosen times."""

from functools import partial
from itertools import islice

import pytest
import torch
from collector_parts import Counting, Reporter, Steered, arrange, assert_unbroken, same, stored
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rl_collectors import Collector, EpsilonGreedy, Linear, WorkerError
from rl_envs.transforms import Normalize
from rl_specs import Categorical


def steered(delays, policy=None, frames=2, lengths=(50,), folder=None, **options):
    envs = [partial(Counting, lengths, first, folder) for first in range(len(delays))]
    return Collector(envs, policy, frames, workers=len(delays), backend=Steered(*delays), **options)


def ids(batch):
    return batch["env_id"][:, 0].tolist()


def test_first_ready_collection_does_not_wait_for_a_slow_worker():
    with steered([0, 1000], sync=False) as collector:
        assert [ids(batch) for batch in islice(collector, 5)] == [[0]] * 5


def test_ready_workers_take_turns():
    with steered([0, 0, 0], sync=False) as collector:
        assert [ids(batch) for batch in islice(collector, 6)] == [[0], [1], [2]] * 2


def test_straggler_is_left_out_and_its_rollout_comes_later_with_its_own_version():
    with steered([0, 1, 0], frames=4, wait_for=2) as collector:
        first = next(collector)
        collector.update_weights()
        second = next(collector)
    assert (first.shape, ids(first), ids(second)) == ((2, 2), [0, 2], [0, 1])
    assert second["policy_version"].tolist() == [[1, 1], [0, 0]]


@settings(max_examples=25)
@given(
    delays=st.lists(st.integers(0, 9), min_size=2, max_size=4),
    updates=st.lists(st.integers(0, 3), min_size=1, max_size=4),
    bound=st.integers(0, 3),
    wait_for=st.integers(1, 2),
    sync=st.booleans(),
)
def test_staleness_is_bounded_and_every_gap_is_marked(delays, updates, bound, wait_for, sync):
    batches = []
    with steered(delays, sync=sync, wait_for=wait_for, max_staleness=bound) as collector:
        for count in (updates * 12)[:12]:
            batches.append(next(collector))
            assert collector.policy_version - batches[-1]["policy_version"].min() <= bound
            assert len(set(ids(batches[-1]))) == wait_for
            for _ in range(count):
                collector.update_weights()
        assert collector.dropped_frames == 0 or max(updates) > 1
    assert_unbroken(batches)


def test_rollout_that_grew_too_old_is_dropped_and_counted():
    with steered([0], sync=False, max_staleness=1) as collector:
        next(collector)
        collector.update_weights()
        collector.update_weights()
        batch = next(collector)
        assert collector.dropped_frames == 2
    assert batch["observation"][0, :, 2].tolist() == [4, 5]
    assert batch["is_init"].tolist() == [[True, False]]


def test_workers_act_with_the_weights_of_the_last_update_and_get_each_version_once():
    policy, backend = Reporter(), Steered(0, 0)
    with Collector(Counting, policy, 6, workers=2, backend=backend) as collector:
        for value in (2, 3):
            policy.set(value)
            collector.update_weights()
        policy.set(4)
        assert collector.worker_versions == [0, 0]
        assert all((batch["action"] == 3).all() for batch in islice(collector, 2))
        assert collector.worker_versions == [2, 2]
    assert backend.weights_sent == [(0, 0), (1, 0), (0, 2), (1, 2)]


def test_function_policy_brings_along_the_network_it_closes_over():
    network = Reporter()
    with steered([0], lambda state: network(state)) as collector:
        network.set(2)
        assert (next(collector)["action"] == 1).all()
        collector.update_weights()
        assert (next(collector)["action"] == 2).all()


def test_policy_factory_builds_what_cannot_be_pickled():
    policy = Reporter()
    policy.unpicklable = (value for value in range(3))
    with pytest.raises(TypeError, match="inside make_env or make_policy"):
        steered([0], policy)
    policy.set(5)
    with steered([0], policy, make_policy=Reporter) as collector:
        assert (next(collector)["action"] == 5).all()


def test_exploration_schedule_travels_with_the_weights():
    explorer = EpsilonGreedy(Reporter(), Categorical(1000), Linear(1.0, 0.0, frames=100))
    with steered([0], explorer, frames=20) as collector:
        assert (next(collector)["action"] != 1).sum() >= 18
        explorer.set_frames(100)
        collector.update_weights()
        assert (next(collector)["action"] == 1).all()


def test_workers_differ_even_if_make_env_names_a_seed():
    with Collector(lambda: Counting().seed(0), None, 12, workers=2, backend=Steered(0, 0)) as collector:
        assert len(next(collector)["draw"].unique(dim=0)) == 6


def test_workers_may_have_different_numbers_of_envs():
    envs = [partial(Counting, (3,)), partial(Counting, (3, 3), 1)]
    with Collector(envs, None, 6, workers=2, backend=Steered(0, 0)) as collector:
        assert next(collector)["env_id"].tolist() == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("options", [{}, {"sync": False}, {"restarts": 1}, {"episodes": True}], ids=str)
def test_new_collector_goes_on_from_saved_state(options):
    def make(policy, seed):
        return steered([0], policy, frames=4, lengths=(3, 7), seed=seed, random_frames=10, **options)

    policy = Reporter()
    with make(policy, 0) as collector:
        next(collector)
        policy.set(2)
        collector.update_weights()
        policy.set(3)  # Never sent.
        state = stored(collector.state_dict())
        expected = list(islice(collector, 4))
    with make(Reporter(), 1) as collector:
        collector.load_state_dict(state)
        assert all(same(batch, next(collector)) for batch in expected)


def test_state_of_other_workers_is_refused():
    with steered([0, 0]) as two, steered([0]) as one, pytest.raises(ValueError, match="'workers': 2"):
        one.load_state_dict(two.state_dict())


def test_restarts_run_out(tmp_path):
    with steered([0], folder=tmp_path, restarts=1) as collector:
        arrange("raise", tmp_path, 0)
        next(collector)
        arrange("raise", tmp_path, 0)
        with pytest.raises(WorkerError, match=r"All 1 restarts are used up\. Worker 0 raised"):
            next(collector)


def test_restart_keeps_a_staleness_bound_and_begins_with_is_init(tmp_path):
    with steered([0], folder=tmp_path, restarts=1, max_staleness=0, seed=0) as collector:
        first = next(collector)
        collector.update_weights()
        arrange("raise", tmp_path, 0)
        second = next(collector)
    assert second["policy_version"].tolist() == [[1, 1]]
    assert second["is_init"].tolist() == [[True, False]]
    assert not torch.equal(first["draw"], second["draw"])


def test_episode_cut_by_a_restart_is_handed_out_as_truncated(tmp_path):
    with steered([0], frames=3, lengths=(4,), folder=tmp_path, restarts=1, episodes=True) as collector:
        assert next(collector).shape == (1, 4)
        arrange("raise", tmp_path, 0)
        batch = next(collector)
    assert batch["mask"].sum(1).tolist() == [2, 4]
    assert batch["next", "truncated"][0, :2].tolist() == [False, True]


def test_hung_worker_is_noticed_while_others_keep_answering():
    with (
        steered([0, 10**9], sync=False, timeout=0.2) as collector,
        pytest.raises(WorkerError, match="Worker 1"),
    ):
        sum(1 for _ in collector)


def test_failure_in_make_env_is_not_retried():
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        Collector(lambda: 1 / 0, workers=1, backend=Steered(0), restarts=5)


def test_factory_of_another_architecture_is_reported():
    with pytest.raises(WorkerError, match="Unexpected key"):
        steered([0], Reporter(), make_policy=nn.Identity)


def normalised(first):
    return Counting((50,), first).append(Normalize("level"))


@pytest.mark.parametrize("sync", [True, False])
def test_normaliser_counts_each_observation_once(sync):
    envs = [partial(normalised, first) for first in range(3)]
    with Collector(envs, None, 6, workers=3, backend=Steered(0, 1, 2), sync=sync) as collector:
        levels = 100.0 + 10 * torch.cat([batch["env_id"].flatten() for batch in islice(collector, 9)])
        statistics = collector.statistics()
    # Each env also shows its first observation.
    assert statistics["0.level.count"] == len(levels) + 3
    assert statistics["0.level.sum"] == levels.sum() + 330


@pytest.mark.parametrize("workers", [0, 2])
def test_loaded_statistics_reach_every_env(workers):
    trained = normalised(5)
    trained.rollout(40)
    where = {"workers": 2, "backend": Steered(0, 0)} if workers else {}
    with Collector(partial(normalised, 0), None, 2, **where) as collector:
        collector.load_statistics(trained.statistics())
        assert (next(collector)["level"] < -3).all()
        with pytest.raises(ValueError, match=r"0\.level\.count"):
            collector.load_statistics({})


def test_worker_that_never_starts_is_reported_as_such(monkeypatch):
    class Full(Steered):
        def ready(self, workers, timeout):
            return []

    monkeypatch.setattr("rl_collectors.pool.START_TIMEOUT", 0.01)
    with pytest.raises(WorkerError, match="still starting: is there room"):
        Collector(Counting, workers=1, backend=Full(0), timeout=0.01)
