"""A run that is killed at any moment, and then resumed, ends as if nothing had happened."""

import csv
import json
import os
import random
import shutil
import subprocess
import sys
import time

import pytest
import torch

from rl_trainers.cli import main
from rl_trainers.runs.state_file import load_state


def outcome(run):
    """All that a run leaves behind, less its timings."""

    def untimed(record):
        return {name: value for name, value in record.items() if not name.endswith("seconds")}

    with (run / "metrics.csv").open(newline="") as file:
        metrics = list(map(untimed, csv.DictReader(file)))
    texts = {
        "files": sorted(path.relative_to(run).as_posix() for path in run.rglob("*") if path.name != ".lock"),
        "config": (run / "config.yaml").read_text(),
        "summary": untimed(json.loads((run / "summary.json").read_text())),
        "metrics": metrics,
    }
    states = sorted(run.glob("checkpoint/*/trainer.safetensors")) + list(run.glob("checkpoint/best*"))
    return texts, [load_state(file)["algorithm"] for file in states]


def assert_same(run, expected):
    texts, states = outcome(run)
    assert texts == expected[0]
    torch.testing.assert_close(states, expected[1], atol=0, rtol=0)


def going_on(run, training):
    """A run that has no config yet is started again."""
    return ["resume", str(run)] if (run / "config.yaml").exists() else [*training.split(), "--out", str(run)]


def test_a_run_goes_on_from_what_each_change_to_its_folder_leaves(tmp_path, monkeypatch):
    training = "train a2c --env CartPole-v1 --steps 16 --num-envs 2 --rollout-steps 4 --hidden 4"
    training += " --eval-every 8 --eval-episodes 1 --checkpoint-seconds 1e-9"
    run, moments = tmp_path / "run", []

    def after_a_copy(change):
        def wrapped(*arguments, **options):
            if run.exists() and None not in moments:
                moments.append(None)  # Copying makes folders too.
                moments[-1] = shutil.copytree(run, tmp_path / str(len(moments)))
            return change(*arguments, **options)

        return wrapped

    with monkeypatch.context() as patch:
        for name in ("mkdir", "rename", "replace", "rmdir", "unlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        assert main(going_on(run, training)) == 0
    expected = outcome(run)
    assert len(moments) > 20
    for moment in moments:
        assert main(going_on(moment, training)) == 0
        assert_same(moment, expected)


STEPS = 6400
MOMENTS = ["start-up", "new folder", *["write", "anywhere", "start-up", "write", "anywhere", "write"] * 3]


def saved_steps(run):
    return max((int(path.name) for path in run.glob("checkpoint/[0-9]*")), default=-1)


def kill(run, training, moment, after_step, chance):
    """Starts or resumes the run in a process of its own, and kills that."""

    def wait_until(happened, pause):
        while not happened() and process.poll() is None:
            time.sleep(pause)

    after_step, deadline = max(after_step, saved_steps(run)), time.monotonic() + chance.uniform(0, 5)
    command = [sys.executable, "-m", "rl_trainers", *going_on(run, training)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            if moment == "start-up":
                wait_until(lambda: time.monotonic() > deadline or saved_steps(run) > after_step, 0.02)
            elif moment == "new folder":
                wait_until(run.exists, 0.002)
            else:
                wait_until(lambda: saved_steps(run) > after_step, 0.02)
                time.sleep(chance.uniform(0, 0.02))
                if moment == "write":
                    wait_until((run / "checkpoint" / "partial").exists, 0.0005)
                    time.sleep(chance.uniform(0, 0.002))
            assert process.poll() is None, process.stderr.read()
        finally:
            process.kill()


@pytest.mark.heavy
@pytest.mark.parametrize(
    "algorithm",
    ["ppo --epochs 4", "rainbow --warmup-steps 100 --updates-per-step 0.1"],
    ids=["ppo", "rainbow"],
)
def test_twenty_kills_lose_nothing(algorithm, tmp_path):
    training = (
        f"train {algorithm} --env CartPole-v1 --steps {STEPS} --num-envs 4 --rollout-steps 8 --hidden 32"
    )
    training += " --eval-every 500 --eval-episodes 2 --log-every 100 --checkpoint-seconds 0.001"
    whole, run, chance = tmp_path / "whole", tmp_path / "killed", random.Random(0)
    assert main(going_on(whole, training)) == 0
    inside_writes = 0
    for moment, step in zip(MOMENTS, sorted(chance.sample(range(STEPS * 3 // 4), 20)), strict=True):
        kill(run, training, moment, step, chance)
        left = sorted(path.name for path in run.glob("checkpoint/*"))
        inside_writes += "partial" in left
        print(moment, left)
    assert inside_writes
    assert main(going_on(run, training)) == 0
    assert_same(run, outcome(whole))
