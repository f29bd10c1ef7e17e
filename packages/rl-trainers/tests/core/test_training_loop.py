"""Callbacks, early stopping, checkpoint rotation, precision and several learner processes."""

import csv
import json
import socket
import subprocess
import sys

import pytest
import torch

from rl_trainers import Callback, RunError, Trainer, train
from rl_trainers.runs.state_file import load_state

SMALL = {"env": "CartPole-v1", "num_envs": 4, "rollout_steps": 8, "hidden": [8], "log_every": 32}


def rows(trainer):
    with open(trainer.path / "metrics.csv", newline="") as file:
        return list(csv.DictReader(file))


class Recorder(Callback):
    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def on_start(self, trainer):
        self.events.append("start")

    def on_update(self, trainer, batch, metrics):
        self.events.append(("update", tuple(batch.shape), "grad_norm" in metrics))

    def on_log(self, trainer, row):
        self.events.append(("log", row["steps"]))
        if row["steps"] == self.stop_at:
            trainer.stop()

    def on_checkpoint(self, trainer, checkpoint):
        self.events.append(("checkpoint", checkpoint.name))

    def on_end(self, trainer):
        self.events.append("end")


def test_a_callback_sees_every_event_and_can_stop_the_run(tmp_path):
    recorder = Recorder(stop_at=64)
    trainer = train("a2c", out=tmp_path, steps=320, quiet=True, callbacks=[recorder], **SMALL)
    update = ("update", (4, 8), True)
    saves = [("checkpoint", "0"), ("checkpoint", "64")]
    assert recorder.events == ["start", saves[0], update, ("log", 32), update, ("log", 64), saves[1], "end"]
    assert trainer.run(quiet=True).steps == 320


def test_a_target_return_stops_at_the_first_evaluation_that_reaches_it(tmp_path):
    trainer = train("a2c", out=tmp_path, quiet=True, eval_every=64, target_return=5, **SMALL)
    assert trainer.steps == Trainer.load(tmp_path).steps == 64


def test_without_evaluations_a_target_return_waits_for_twenty_episodes(tmp_path):
    trainer = train("a2c", out=tmp_path, quiet=True, target_return=5, **SMALL)
    episodes = [int(row["episodes"]) for row in rows(trainer)]
    assert episodes[-2] < 20 <= episodes[-1]


def test_rotation_keeps_the_latest_and_the_best(tmp_path):
    settings = {"steps": 320, "checkpoint_seconds": 1e-9, "keep_checkpoints": 3, "eval_every": 32, "lr": 0.05}
    trainer = train("a2c", out=tmp_path, quiet=True, eval_episodes=3, **SMALL, **settings)
    kept = sorted(path.name for path in (tmp_path / "checkpoint").iterdir())
    assert kept == ["256", "288", "320", "best.safetensors"]
    score, step = max((float(row["eval_return"]), int(row["steps"])) for row in rows(trainer))
    best = Trainer.load(tmp_path, checkpoint="best")
    assert (best._evaluation()["eval_return"], best.steps) == (pytest.approx(score), step)
    assert sum(best.evaluate()) / 3 != pytest.approx(score)  # Other episodes than those that chose it.
    assert Trainer.load(tmp_path, checkpoint=288).steps == 288
    with pytest.raises(RunError, match="holds 256, 288, 320, best, but not 32"):
        Trainer.load(tmp_path, checkpoint=32)


def test_the_time_split_adds_up(tmp_path):
    train("dqn", out=tmp_path, quiet=True, steps=640, warmup_steps=32, **SMALL)
    summary = json.loads((tmp_path / "summary.json").read_text())
    parts = [summary[f"{part}_seconds"] for part in ("collect", "sample", "update")]
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(summary["train_seconds"], abs=0.003)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_first_ratio_of_each_rollout_is_one(precision, tmp_path):
    divergences = []

    class Watch(Callback):
        def on_update(self, trainer, batch, metrics):
            divergences.append(metrics["kl"])

    settings = SMALL | {"env": "Pendulum-v1", "epochs": 2, "minibatch_size": 32, "lr": 0.01, "steps": 128}
    train("ppo", out=tmp_path, quiet=True, callbacks=[Watch()], precision=precision, **settings)
    assert max(divergences[::2]) < 1e-7 < min(divergences[1::2])


def test_bfloat16_is_used_in_the_networks_and_not_in_the_weights(tmp_path):
    trainer = train("sac", out=tmp_path, quiet=True, precision="bfloat16", steps=96, warmup_steps=32, **SMALL)
    seen = set()
    for module in trainer.algorithm.modules():
        if isinstance(module, torch.nn.ReLU):
            module.register_forward_hook(lambda _, inputs, output: seen.add(output.dtype))
    trainer.run(128, quiet=True)
    assert seen == {torch.bfloat16}
    assert {parameter.dtype for parameter in trainer.algorithm.parameters()} == {torch.float32}


def test_a_waiting_gradient_survives_a_checkpoint(tmp_path):
    settings = SMALL | {"accumulate": 3, "optimizer": "rmsprop", "quiet": True}
    whole = train("a2c", out=tmp_path / "whole", steps=192, **settings)
    train("a2c", out=tmp_path / "parts", steps=128, **settings)
    parts = Trainer.load(tmp_path / "parts", steps=192).run(quiet=True)
    torch.testing.assert_close(parts.algorithm.state_dict(), whole.algorithm.state_dict(), atol=0, rtol=0)


TWO_LEARNERS = """
import os, pathlib, torch, rl_trainers
from rl_trainers import cli
from rl_trainers.runs.state_file import save_state

torch.distributed.init_process_group("gloo")
flags = "--env CartPole-v1 --num-envs 4 --rollout-steps 8 --hidden 8 --epochs 2 --kl-target 0.01".split()
assert cli.main(["train", "ppo", "--out", "parts", "--steps", "64", *flags]) == 0
assert cli.main(["resume", "parts", "--steps", "128"]) == 0
whole = rl_trainers.train("ppo", config="parts/config.yaml", out="whole")
save_state(dict(whole.policy().state_dict()), pathlib.Path(f"policy-{os.environ['RANK']}"))
torch.distributed.destroy_process_group()
"""


def test_two_learners_hold_the_same_weights_see_different_data_and_resume_exactly(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "learn.py").write_text(TWO_LEARNERS)
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    subprocess.run([sys.executable, *launch.split(), "learn.py"], cwd=tmp_path, check=True)
    first, second = (load_state(tmp_path / f"policy-{rank}") for rank in range(2))
    resumed = Trainer.load(tmp_path / "parts")
    for other in (second, dict(resumed.policy().state_dict())):
        torch.testing.assert_close(other, first, atol=0, rtol=0)
    checkpoint = tmp_path / "parts" / "checkpoint" / "128"
    streams = [
        (path / "rollouts.safetensors").read_bytes() for path in (checkpoint, checkpoint / "learner-1")
    ]
    assert streams[0] != streams[1]
    alone = train("ppo", config=tmp_path / "parts" / "config.yaml", out=tmp_path / "alone", quiet=True)
    assert not torch.equal(alone.algorithm.critic.layers[0].weight, resumed.algorithm.critic.layers[0].weight)
