"""Members in worker processes and on Ray, and a population that is killed."""

import json
import subprocess
import sys
import time

import psutil
import pytest
from test_evolution import always_mutating, create, weights  # noqa: F401
from test_train_on_ray import cluster, ray  # noqa: F401
from torch.testing import assert_close

from rl_trainers import Trainer
from rl_trainers.evolution import Population

pytestmark = pytest.mark.heavy
SETTINGS = {"population": 3, "steps": 64, "share_replay": True}


def assert_same_as_in_process(population, folder, **settings):
    alone = create("dqn", folder, **SETTINGS | settings).run(quiet=True)
    assert (population.path / "history.json").read_text() == (alone.path / "history.json").read_text()
    assert_close(weights(population.best), weights(alone.best), atol=0, rtol=0)


def test_after_kill_9_the_workers_end_and_the_population_goes_on_to_the_same_result(tmp_path):
    folder = create("dqn", tmp_path / "killed", parallel=2, **SETTINGS).path
    with subprocess.Popen([sys.executable, "-m", "rl_trainers", "evolve", "--resume", folder]) as process:
        while not (folder / "members/2-1").exists():
            assert process.poll() is None
            time.sleep(0.01)
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert len(workers) >= 2
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
        time.sleep(0.1)
    assert len(json.loads((folder / "history.json").read_text())["generations"]) < 8
    assert_same_as_in_process(Population.load(folder, parallel=0).run(quiet=True), tmp_path / "alone")


def test_members_on_ray_give_the_same_result(ray, cluster, tmp_path):  # noqa: F811
    on_ray = create("dqn", tmp_path / "ray", parallel=2, parallel_backend="ray", **SETTINGS | {"steps": 24})
    assert_same_as_in_process(on_ray.run(quiet=True), tmp_path / "alone", steps=24)


@pytest.mark.usefixtures("always_mutating")
def test_a_member_with_collectors_of_its_own_sends_them_its_new_networks(tmp_path):
    memory = {"memory": "gru", "memory_size": 8, "sequence_length": 2, "workers": 1, "steps": 16}
    ranges = dict.fromkeys(["hidden", "hidden.depth", "memory_layers"])
    mutating = {"population": 1, "elites": 0, "mutations": {"architecture": 1}, "ranges": ranges}
    best = Trainer.load(create("impala", tmp_path, parallel=1, **memory | mutating).run(quiet=True).best)
    assert (best.steps, best.algorithm.updates) == (16, 2)
    assert best.config.memory_size > 8
