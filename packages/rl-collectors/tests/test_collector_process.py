import os
import signal

import pytest
from collector_parts import Counting
from test_collector_pitfalls import Data, Failures, Lifecycle, Orphans, job

from rl_collectors import Collector, WorkerError


@pytest.fixture(scope="module")
def place():
    return lambda size: {"workers": size}


@pytest.fixture(
    params=[("hang", "exit"), pytest.param(("exit", "hang"), marks=pytest.mark.heavy)], ids="-".join
)
def faults(request):
    return request.param


class TestProcessData(Data):
    pass


class TestProcessLifecycle(Lifecycle):
    runs = 2


@pytest.mark.heavy
@pytest.mark.timeout(1800)
class TestFiftyProcessCollectors(Lifecycle):
    pass


class TestProcessFailures(Failures):
    pass


class TestProcessOrphans(Orphans):
    pass


def test_workers_outlive_signals_to_the_group_and_close_at_exit(tmp_path):
    with job(tmp_path, "process") as (process, ask):
        assert ask("next(collector).numel()") == "6"
        os.killpg(process.pid, signal.SIGINT)
        os.killpg(process.pid, signal.SIGTERM)
        assert ask("next(collector).numel(), collector.state_dict()['frames']") == "(6, 12)"
        _, errors = process.communicate(timeout=120)  # The script ends without closing its collector.
    assert (process.returncode, errors) == (0, "")
    assert (tmp_path / "closed-0").exists()


@pytest.mark.heavy
def test_bus_error_points_to_the_size_of_shared_memory():
    with Collector(Counting, None, 3, workers=1) as collector:
        os.kill(int(next(collector)["pid"][0, 0]), signal.SIGBUS)
        with pytest.raises(WorkerError, match=r"Bus error.*--shm-size"):
            sum(1 for _ in collector)
