"""Worker processes and first-ready stepping. A worker takes seconds to start, so each test covers much."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from multiprocessing import resource_tracker

import psutil
import pytest
import torch
from counting_simulators import CountingEnv, CountingGym

from rl_envs import FirstReady, WorkerError, make


def resources():
    process = psutil.Process()
    workers = [child.pid for child in process.children() if "spawn_main" in " ".join(child.cmdline())]
    return workers, process.num_fds(), [m.path for m in process.memory_maps() if "/psm_" in m.path]


def test_workers_equal_one_process_and_leave_nothing_when_one_raises():
    options = {"num_envs": 3, "seed": 0, "render_mode": "rgb_array"}
    here = make("CartPole-v1", **options)
    with make("CartPole-v1", workers=2, **options) as spread:
        first, expected = spread.rollout(30), here.rollout(30)
        saved, second = spread.state_dict(), spread.rollout(30)
        spread.load_state_dict(saved)
        assert (spread.rollout(30) == second).all()
        assert (second == here.rollout(30)).all()
        assert (first == expected).all()
        assert torch.equal(spread.render([2, 0]), here.render([2, 0]))

        with pytest.raises(WorkerError, match="no_such_method"):
            spread.call("no_such_method")
        spread.call("set_wrapper_attr", "gravity", 1.0, rows=[2])
        assert spread.call("gravity") == [9.8, 9.8, 1.0]

        with pytest.raises(WorkerError, match=r"(?s)worker 1 \(envs 2 to 2\) raised.*Traceback.*invalid"):
            spread.rollout(1, lambda state: state.set("action", torch.tensor([0, 0, 7])))
        workers, _, memory = resources()
        assert (workers, memory) == ([], [])


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGKILL, "exited with code -9"), (signal.SIGSTOP, "no answer in 2 s")]
)
def test_a_worker_that_dies_or_hangs_is_reported_and_cleared_away(number, message):
    resource_tracker.ensure_running()
    before = resources()
    env = make(CountingEnv, 3, workers=1, worker_timeout=2)
    assert env.rollout(4)["next", "done"].sum() == 2
    (worker,) = resources()[0]
    os.kill(worker, number)
    with pytest.raises(WorkerError, match=message):
        env.rollout(1)
    assert resources() == before


@pytest.mark.heavy
def test_a_busy_worker_exits_when_its_parent_is_killed(tmp_path):
    script = tmp_path / "parent.py"
    script.write_text(
        "import os, time, gymnasium, rl_envs\n"
        "class Stuck(gymnasium.Env):\n"
        "    observation_space = action_space = gymnasium.spaces.Box(0, 1)\n"
        "    def reset(self, seed=None):\n"
        "        print(os.getpid(), flush=True)\n"
        "        time.sleep(200)\n"
        "if __name__ == '__main__':\n"
        "    rl_envs.make(Stuck, workers=1).reset()\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as parent:
        assert int(parent.stdout.readline()) != parent.pid
        parent.kill()
        start = time.monotonic()
        assert parent.stdout.read() == b""  # The pipe closes with its last writer.
        assert time.monotonic() - start < 100


class Gated(CountingGym):
    def __init__(self, gate):
        super().__init__(1)
        self.gate = gate

    def step(self, action):
        assert self.gate.wait(30)
        return super().step(action)


def ones(state):
    return state.set("action", torch.ones(len(state), dtype=torch.long))


def test_first_ready_goes_on_without_the_slow_env():
    gate = threading.Event()
    with FirstReady([partial(make, partial(Gated, gate)), partial(make, CountingGym, 2)]) as envs:
        first = envs.reset(seed=0)
        envs.send(ones(first))
        for step in (1, 2, 3, 4, 1):
            transition, state = envs.receive()
            assert transition["env_id"].tolist() == [1, 2]
            assert transition["next", "observation"][:, 2].tolist() == [step, step]
            envs.send(ones(state))
        with pytest.raises(ValueError, match="already taking a step"):
            envs.send(first[:1])
        gate.set()
        transition, state = envs.receive(at_least=3)
        assert transition["next", "observation"].tolist() == [[1, 0, 1], [0, 1, 2], [0, 1, 2]]
        with pytest.raises(ValueError, match="step together"):
            envs.send(ones(state)[2:])
        with pytest.raises(RuntimeError, match="No step is under way"):
            envs.receive()


def test_first_ready_seeds_its_envs_apart_and_repeats():
    with FirstReady([partial(make, "CartPole-v1", 2)] * 2) as envs:
        starts = [envs.reset(seed)["observation"] for seed in (0, 1, 0)]
    assert torch.equal(starts[0], starts[2])
    assert len(torch.cat(starts).unique(dim=0)) == 8


def test_first_ready_refuses_envs_with_different_specs():
    with pytest.raises(ValueError, match="same specs"):
        FirstReady([partial(make, "CartPole-v1"), partial(make, "Pendulum-v1")])
