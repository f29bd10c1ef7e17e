"""`rl train --backend ray`, on a real cluster on loopback."""

import json

import pytest

from rl_trainers.cli import main

COMMAND = "train ppo --env CartPole-v1 --steps 128 --num-envs 2 --rollout-steps 16 --epochs 1 --hidden 8"


def train(run):
    return main([*COMMAND.split(), "--workers", "2", "--backend", "ray", "--out", str(run)])


@pytest.fixture
def ray(ray_environment):
    import ray

    yield ray
    ray.shutdown()


@pytest.fixture
def cluster(ray, monkeypatch):
    from ray.cluster_utils import Cluster

    head = {"num_cpus": 2, "include_dashboard": False, "no_monitor": True, "include_log_monitor": False}
    nodes = Cluster(initialize_head=True, head_node_args=head)
    monkeypatch.setenv("RAY_ADDRESS", nodes.address)
    yield
    ray.shutdown()
    nodes.shutdown()


def test_without_a_cluster_none_is_started_and_the_message_says_how(ray, tmp_path, capsys):
    assert train(tmp_path / "run") == 1
    message = capsys.readouterr().err
    assert all(part in message for part in ("error: No Ray cluster is named", "ray start", "RAY_ADDRESS"))
    assert "Traceback" not in message
    assert not ray.is_initialized()


def test_training_runs_on_two_actors(ray, cluster, tmp_path, capsys):
    run = tmp_path / "run"
    assert train(run) == 0
    assert json.loads((run / "summary.json").read_text())["steps"] == 128
    actors = ray._private.state.actors().values()
    assert [actor["ActorClassName"] for actor in actors] == ["_Actor"] * 2

    capsys.readouterr()
    assert main(["eval", str(run), "--episodes", "2", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["returns"]) == 2


def test_a_sweep_runs_on_the_cluster(ray, cluster, tmp_path):
    tiny = "--env CartPole-v1 --steps 32 --num-envs 2 --rollout-steps 8 --seed 1 2"
    assert main(["sweep", "a2c", *tiny.split(), "--parallel-backend", "ray", "--out", str(tmp_path)]) == 0
    assert (tmp_path / "results.csv").read_text().count(",done,") == 2
