import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from collector_parts import arrange, eventually
from test_collector_pitfalls import Data, Failures, Lifecycle, alive


@pytest.fixture(scope="module")
def place():
    return lambda size: {"workers": size}


class TestProcessData(Data):
    pass


class TestProcessLifecycle(Lifecycle):
    runs = 3


@pytest.mark.heavy
@pytest.mark.timeout(1800)
class TestFiftyProcessCollectors(Lifecycle):
    pass


class TestProcessFailures(Failures):
    pass


SCRIPT = """
import signal, sys
from functools import partial
from collector_parts import Counting
from rl_collectors import Collector

if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    collector = Collector(partial(Counting, folder=sys.argv[1]), frames_per_batch=6, workers=1, sync=False)
    for line in sys.stdin:
        print(eval(line), flush=True)
"""


@pytest.fixture
def job(tmp_path):
    """A script that holds a collector, in a process group of its own, and a way to evaluate lines in it."""
    (tmp_path / "job.py").write_text(SCRIPT)
    process = subprocess.Popen(
        [sys.executable, tmp_path / "job.py", tmp_path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])},
        start_new_session=True,
    )

    def ask(line):
        print(line, file=process.stdin, flush=True)
        return process.stdout.readline().strip()

    with process:
        yield process, ask
        process.kill()


def test_workers_outlive_signals_to_the_group_and_close_at_exit(job, tmp_path):
    process, ask = job
    assert ask("next(collector).numel()") == "6"
    os.killpg(process.pid, signal.SIGINT)
    os.killpg(process.pid, signal.SIGTERM)
    assert ask("next(collector).numel(), collector.state_dict()['frames']") == "(6, 12)"
    _, errors = process.communicate(timeout=60)  # The script ends without closing its collector.
    assert (process.returncode, errors) == (0, "")
    assert (tmp_path / "closed-0").exists()


def test_workers_exit_when_the_parent_is_killed_even_if_they_hang(job, tmp_path):
    process, ask = job
    assert ask("next(collector).numel(), collector.state_dict()['frames']") == "(6, 6)"
    arrange("hang", tmp_path, 0)
    assert ask("next(collector).numel()") == "6"
    eventually(lambda: not (tmp_path / "fault-0").exists())
    children = psutil.Process(process.pid).children()
    mapped = {entry.path.split()[0] for child in children for entry in child.memory_maps()}
    blocks = [Path(path) for path in mapped if path.startswith("/dev/shm/psm_")]
    assert len(blocks) >= 2
    process.kill()
    eventually(lambda: not any(alive(child.pid) for child in children))
    assert not any(block.exists() for block in blocks)
