"""One table of the ways in which collectors go wrong. Each backend's test file runs all of it."""

import contextlib
import gc
import os
import re
import subprocess
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from collector_parts import Counting, Reporter, Steered, arrange, assert_unbroken, eventually, same, stored

from rl_collectors import Collector, WorkerError, evaluate
from rl_envs.transforms import Normalize

LENGTHS = (3, 4, 6, 2, 5, 1)
STEPS = 5


def counting(first, count, folder=None):
    env = Counting(LENGTHS[first : first + count], first, folder)
    return env.append(Normalize("level"))


def expected_steps(length, count):
    """Rows of (episode, step, terminated, truncated), worked out without an env."""
    episodes_and_steps = (divmod(time, length) for time in range(count))
    return torch.tensor(
        [
            (e, s, s == length - 1 and e % 2 == 0, s == length - 1 and e % 2 == 1)
            for e, s in episodes_and_steps
        ]
    )


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def shared_memory(process):
    return [entry.path for entry in process.memory_maps() if entry.path.startswith("/dev/shm/psm_")]


def resources():
    gc.collect()
    me = psutil.Process()
    return {
        "descriptors": me.num_fds(),
        "children": len(me.children()),
        "shared memory": len(shared_memory(me)),
    }


def opened(place, policy, folder=None, *, size=2, frames=6 * STEPS, **options):
    """A collector over six counting envs. `place(size)` gives the arguments that choose its backend."""
    where = place(size)
    count = 6 // max(where["workers"], 1)
    envs = [partial(counting, first, count, folder) for first in range(0, 6, count)]
    return Collector(envs, policy, frames, **where, **options)


class Data:
    """These share one collector, which is set back to its start for each. A new worker takes seconds."""

    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, place):
        policy = Reporter()
        with opened(place, policy, seed=0) as collector:
            yield collector, policy, collector.state_dict()

    @pytest.fixture
    def policy(self, started):
        started[1].set(1)
        return started[1]

    @pytest.fixture
    def collector(self, started, policy):
        started[0].load_state_dict(started[2])
        return started[0]

    @pytest.fixture
    def rollout(self, collector):
        return torch.cat([next(collector) for _ in range(4)], 1)

    def test_every_env_follows_the_table(self, rollout):
        assert rollout.shape == (6, 20)
        for env, length in enumerate(LENGTHS):
            row, (episode, step, terminated, truncated) = rollout[env], expected_steps(length, 20).T
            ids = torch.full((20,), env)
            assert torch.equal(row["env_id"], ids)
            assert torch.equal(row["observation"], torch.stack([ids, episode, step], 1).float())
            # The true successor, never the first observation of the next episode.
            assert torch.equal(row["next", "observation"], torch.stack([ids, episode, step + 1], 1).float())
            assert torch.equal(row["next", "terminated"], terminated.bool())
            assert torch.equal(row["next", "truncated"], truncated.bool())
            assert torch.equal(row["next", "done"], step == length - 1)
            assert torch.equal(row["is_init"], step == 0)

    def test_truncated_step_bootstraps_and_terminated_step_does_not(self, rollout):
        outcome = rollout[0]["next"][[2, 5]]
        value = torch.where(outcome["observation"][:, 2] == 3, 10.0, torch.nan)
        target = outcome["reward"] + 0.9 * torch.where(outcome["terminated"], 0.0, value)
        assert target.tolist() == [1.0, 10.0]

    def test_three_episodes_of_three_steps_return_three_each(self, rollout):
        row = rollout[0, :9]
        returns = torch.zeros(3).index_add(0, row["is_init"].cumsum(0) - 1, row["next", "reward"])
        assert returns.tolist() == [3, 3, 3]

    def test_policy_sees_the_first_observation_of_every_episode(self, rollout):
        assert torch.equal(rollout["seen"], rollout["observation"])
        assert (rollout["seen"][rollout["is_init"]][:, 2] == 0).all()

    def test_no_two_envs_or_policies_share_a_random_stream(self, rollout):
        assert len(rollout["draw"].unique(dim=0)) == len(rollout["sample"].unique(dim=0)) == 6

    def test_memory_is_carried_across_batches(self, rollout):
        assert torch.equal(rollout["memory"], rollout["observation"][..., 2])

    def test_next_batch_after_an_update_has_the_new_parameter_buffer_and_version(self, collector, policy):
        before = next(collector)
        policy.set(2)
        collector.update_weights()
        after = next(collector)
        for batch, value in ((before, 1), (after, 2)):
            assert (batch["action"] == value).all()
            assert (batch["buffer"] == value).all()
            assert (batch["policy_version"] == value - 1).all()
        assert set(collector.worker_versions) == {1}

    def test_kept_batch_is_not_overwritten(self, collector):
        first = next(collector)
        copy = first.clone()
        next(collector), next(collector)
        assert (first == copy).all()

    def test_saved_state_goes_on_with_the_same_bits(self, collector, policy):
        next(collector)
        policy.set(2)
        collector.update_weights()
        state, generator = stored(collector.state_dict()), torch.get_rng_state()
        first = [next(collector), next(collector)]
        collector.update_weights()
        collector.load_state_dict(state)
        torch.set_rng_state(generator)
        assert (collector.frames, collector.policy_version) == (30, 1)
        assert all(same(batch, next(collector)) for batch in first)

    def test_normaliser_is_shared_saved_and_frozen_in_evaluation(self, collector):
        for _ in range(3):
            last = next(collector)
        # With two workers, one sees only 100 and the other only 130. Alone, each would normalise to 0.
        if collector.workers:
            assert last["level"][:3].max() < -0.5
            assert last["level"][3:].min() > 0.5
        statistics = stored(collector.statistics())
        with counting(0, 1) as env:
            env.load_statistics(statistics)
            evaluate(env, Reporter(), 2)
            assert all(torch.equal(value, statistics[name]) for name, value in env.statistics().items())
            if collector.workers:
                assert env.eval().reset()["level"].item() == pytest.approx(-1, abs=0.15)

    def test_background_collection_fills_a_buffer_and_pauses(self, collector, policy):
        class Batches(list):
            extend = list.append

        buffer = Batches()
        collector.start(buffer)
        try:
            eventually(lambda: len(buffer) >= 2)
            policy.set(2)
            collector.update_weights()
            eventually(lambda: (buffer[-1]["policy_version"] == 1).all())
            collector.pause()
            count = len(buffer)
            time.sleep(0.2)
            assert (len(buffer), collector.frames, collector.running) == (count, 30 * count, False)
            collector.start()
            eventually(lambda: len(buffer) > count)
        finally:
            collector.stop()
        assert_unbroken([*buffer, next(collector)])
        assert all(torch.equal(batch["action"], batch["policy_version"] + 1) for batch in buffer)


def warmed_up(place, seed, folder=None):
    """One worker that takes one step for each batch, the first four at random."""
    return opened(place, Reporter(), folder, size=1, frames=6, seed=seed, random_frames=24)


class Lifecycle:
    """One series of runs serves all three tests."""

    runs = 50
    spare_descriptors = 0

    @pytest.fixture(scope="class")
    @classmethod
    def series(cls, place, tmp_path_factory):
        def run(seed, count=STEPS):
            folder = tmp_path_factory.mktemp("run")
            with warmed_up(place, seed, folder) as collector:
                before = psutil.Process().num_fds()
                batches = list(islice(collector, count))
                growth = psutil.Process().num_fds() - before
            assert (folder / "closed-0").exists()
            return SimpleNamespace(batches=batches, growth=growth, rollout=torch.cat(batches[:STEPS], 1))

        first = run(0, 1000)  # It also starts what lives as long as the interpreter.
        before = resources()
        return [first, *map(run, range(1, cls.runs))], before

    def test_keeping_a_thousand_batches_holds_no_descriptors(self, series):
        first = series[0][0]
        assert first.growth <= self.spare_descriptors
        assert [int(batch["observation"][0, 0, 2]) for batch in first.batches] == [i % 3 for i in range(1000)]

    def test_seeds_give_distinct_streams_that_repeat_on_any_backend(self, series):
        first, other = (run.rollout for run in series[0][:2])
        with warmed_up(lambda size: {"workers": 1, "backend": Steered(0)}, 0) as collector:
            again = torch.cat(list(islice(collector, STEPS)), 1)
        assert (first["action"][:, 4] == 1).all()
        # A policy in this process draws from the caller's generator, which is the caller's to seed.
        for key in ("draw", "action") if first["pid"][0, 0] == os.getpid() else ("draw", "action", "sample"):
            assert torch.equal(first[key], again[key])
            assert len(torch.cat([first[key], other[key]]).unique(dim=0)) == 12

    def test_closing_returns_descriptors_children_and_shared_memory(self, series):
        allowed = {**series[1], "descriptors": series[1]["descriptors"] + self.spare_descriptors}
        eventually(lambda: all(count <= allowed[name] for name, count in resources().items()))


def provoke(collector, fault, folder):
    """The next batch, during which worker 0 misbehaves.

    The deadline is short only while a worker is meant to hang, so that a slow machine never meets it.
    """
    arrange(fault, folder, 0)
    with pytest.MonkeyPatch.context() as patch:
        if fault == "hang":
            patch.setattr(collector._options, "timeout", 0.5)
            # The clock starts once the worker hangs. Else its successor might find the fault instead.
            send = collector._pool.backend.send

            def send_and_await_fault(*message):
                send(*message)
                eventually(lambda: not (folder / "fault-0").exists())

            patch.setattr(collector._pool.backend, "send", send_and_await_fault)
        return next(collector)


class Failures:
    """For backends with workers. Each test ends with a failure, which saves starting workers for that."""

    exit_message = "exit code 7"

    def message(self, fault):
        return {
            "raise": r"(?s)Worker 0 raised.*in misbehave.*ZeroDivisionError: the simulator broke",
            "exit": f"(?s)Worker 0 died.*{self.exit_message}",
            "hang": r"Worker 0 gave no answer for 0\.5 s",
        }[fault]

    def test_first_ready_workers_are_bounded_wait_for_the_consumer_and_stop_together(self, place, tmp_path):
        policy, batches = Reporter(), []
        with opened(place, policy, tmp_path, frames=3 * STEPS, sync=False, max_staleness=2) as collector:
            for update in range(1, 21):
                batches.append(next(collector))
                assert batches[-1].shape == (3, STEPS)
                assert collector.policy_version - batches[-1]["policy_version"].min() <= 2
                policy.set(update + 1)
                collector.update_weights()
            time.sleep(0.5)  # The consumer pauses. Workers must not run ahead and pile up rollouts.
            state = collector.state_dict()
            assert sum(worker["env"]["steps"] for worker in state["workers"]) <= (20 + 2) * STEPS
            assert collector.dropped_frames == 0

            arrange("raise", tmp_path, 0)
            with pytest.raises(WorkerError, match=self.message("raise")):
                sum(1 for _ in collector)
            eventually(lambda: (tmp_path / "closed-3").exists())
            self.check_ended(place, batches, "raise")
        assert_unbroken(batches)
        assert {int(batch["env_id"][0, 0]) for batch in batches} == {0, 3}
        assert all(torch.equal(batch["action"], batch["policy_version"] + 1) for batch in batches)

    def test_first_failure_truncates_open_episodes_and_second_is_an_error(
        self, place, faults, tmp_path, caplog
    ):
        policy, (survived, fatal) = Reporter(), faults
        with opened(place, policy, tmp_path, size=1, restarts=1) as collector:
            batches = [next(collector)]
            policy.set(2)
            collector.update_weights()
            batches.append(provoke(collector, survived, tmp_path))
            assert collector.restarts == 1
            assert re.search(self.message(survived), caplog.text)

            with pytest.raises(WorkerError, match=self.message(fatal)):
                provoke(collector, fatal, tmp_path)
            self.check_ended(place, batches, fatal)
            with pytest.raises(RuntimeError, match="closed"):
                next(collector)
        rollout = torch.cat(batches, 1)
        assert torch.equal(rollout["is_init"][:, 1:], rollout["next", "done"][:, :-1])
        # The old worker's sixth step ends an odd episode in three envs, an even one in one, and cuts two.
        assert rollout["next", "truncated"][:, STEPS].tolist() == [True, True, False, False, True, True]
        assert rollout["next", "terminated"][:, STEPS].tolist() == [False, False, True, True, False, False]
        assert (rollout["observation"][:, STEPS + 1, 1:] == 0).all()
        assert (rollout["action"][:, STEPS + 1 :] == 2).all()
        assert torch.equal(rollout["env_id"][:, -1], torch.arange(6))

    def check_ended(self, place, batches, fault):
        pids = torch.cat([batch["pid"].flatten() for batch in batches]).unique().tolist()
        eventually(lambda: not any(map(alive, pids)))


@contextlib.contextmanager
def job(folder, backend):
    """collector_job.py in a process group of its own, and a way to evaluate lines in it."""
    process = subprocess.Popen(
        [sys.executable, Path(__file__).with_name("collector_job.py"), folder, backend],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )

    def ask(line):
        print(line, file=process.stdin, flush=True)
        return next(answer for answer in process.stdout if answer.startswith("= "))[2:].strip()

    with process:
        try:
            yield process, ask
        finally:
            process.kill()


class Orphans:
    backend = "process"
    hangs = True

    def test_workers_exit_when_the_parent_is_killed(self, place, tmp_path):
        with job(tmp_path, self.backend) as (process, ask):
            worker = int(ask("int(next(collector)['pid'][0, 0])"))
            assert ask("collector.state_dict()['frames']") == "6"
            if self.hangs:
                arrange("hang", tmp_path, 0)
                assert ask("next(collector).numel()") == "6"
                eventually(lambda: not (tmp_path / "fault-0").exists())
            pids = [worker, *(child.pid for child in psutil.Process(process.pid).children())]
            blocks = [Path(path.split()[0]) for path in shared_memory(psutil.Process(worker))]
            assert len(blocks) == (2 if self.backend == "process" else 0)
            process.kill()
            eventually(lambda: not any(map(alive, pids)))
        assert not any(block.exists() for block in blocks)


@pytest.fixture(scope="module")
def place():
    return lambda size: {"workers": 0}


class TestInProcessData(Data):
    pass


class TestInProcessLifecycle(Lifecycle):
    def test_an_exception_reaches_the_caller_as_it_is(self, place, tmp_path):
        with opened(place, Reporter(), tmp_path) as collector:
            arrange("raise", tmp_path, 0)
            with pytest.raises(ZeroDivisionError, match="the simulator broke"):
                next(collector)
