"""A fault, a damaged file or a stranger's config costs no work, and is named in one line."""

import csv
import errno
import os
import shutil
import signal
import threading
import time
from os import makedirs  # noqa: F401 (any module leads to what it imports)

import gymnasium
import numpy as np
import pytest
import torch
from toy_envs import PPO, REPLAY, Counting, column, evaluated, named, rl

from rl_trainers import Callback, Interrupted, RunError, Trainer, train
from rl_trainers.core import stopping
from rl_trainers.runs import state_file

OFTEN = {"checkpoint_seconds": 1e-9, "keep_checkpoints": 2, "quiet": True}


@pytest.fixture
def run(tmp_path):
    return train("dqn", env=named(Counting), out=tmp_path / "run", log_every=16, **REPLAY, **OFTEN).path


def edit(run, name, value):
    lines = (run / "config.yaml").read_text().splitlines()
    (run / "config.yaml").write_text(
        "\n".join(f"{name}: {value}" if x.startswith(f"{name}:") else x for x in lines)
    )


def test_nan_in_a_final_observation_reaches_no_checkpoint(tmp_path):
    class Late(Counting):
        steps = 0

        def look(self):
            Late.steps += 1
            return super().look() * (np.nan if self.time == 4 and Late.steps > 60 else 1)

    with pytest.raises(RunError, match=r"'next', 'observation'.* holds nan"):
        train("dqn", env=Late, out=tmp_path, **REPLAY, **OFTEN)
    assert Trainer.load(tmp_path, env=Counting, steps=100).run(quiet=True).steps == 100


def test_weights_that_are_not_finite_replace_no_good_checkpoint(tmp_path):
    class Spoil(Callback):
        def on_log(self, trainer, row):
            if trainer.steps == 64:
                next(trainer.algorithm.critic.parameters()).data.fill_(torch.inf)

    with pytest.raises(RunError, match=r"inf in the weights.*last good checkpoint is .*32"):
        train(
            "ppo",
            env=named(Counting),
            out=tmp_path,
            callbacks=[Spoil()],
            **PPO,
            **OFTEN | {"keep_checkpoints": 1},
        )
    assert Trainer.load(tmp_path).steps == 32


@pytest.mark.parametrize("file", ["trainer.safetensors", "rollouts.safetensors", "replay.rlb"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "gone"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, file, damage, caplog):
    earlier, path = min((run / "checkpoint").iterdir()), run / "checkpoint" / "64" / file
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink() if damage == "gone" else path.write_bytes(
        content[: len(content) // 2 if damage == "cut" else None]
    )
    assert Trainer.load(run, steps=80).run(quiet=True).steps == 80
    assert f"Using the earlier checkpoint {earlier}" in caplog.text


def test_without_checkpoints_nothing_is_scored_or_erased(run, capsys):
    shutil.rmtree(run / "checkpoint")
    before = (run / "metrics.csv").read_bytes()
    assert (rl("eval", run), rl("resume", run, "--steps", 100), rl("export", run)) == (1, 1, 1)
    assert capsys.readouterr().err.count("holds no checkpoint") == 3
    assert (run / "metrics.csv").read_bytes() == before


def test_metrics_that_a_spreadsheet_saved_go_on_or_stay_untouched(run):
    file = run / "metrics.csv"
    header, *rows = csv.reader(file.read_text().splitlines())
    file.write_text("\n".join(";".join(row) for row in [header, *rows]))
    before = file.read_bytes()
    with pytest.raises(RunError, match="semicolons"):
        Trainer.load(run, steps=80).run(quiet=True)
    assert file.read_bytes() == before
    with file.open("w", encoding="utf-8-sig", newline="") as resaved:
        csv.writer(resaved, quoting=csv.QUOTE_ALL).writerows(
            [[*header, "note"], *([*row, "é"] for row in rows[::-1])]
        )
    assert column(Trainer.load(run, steps=80).run(quiet=True), "steps") == [16, 32, 48, 64, 80]
    assert file.read_text("utf-8").count("é") == 4


def test_a_full_disk_is_one_line_that_names_the_file(run, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(state_file, "save_file", full)
    before = set((run / "checkpoint").iterdir())
    assert rl("resume", run, "--steps", 80) == 1
    assert capsys.readouterr().err.endswith("trainer.safetensors: No space left on device.\n")
    assert set((run / "checkpoint").iterdir()) == before


def test_an_evaluation_reports_its_spread_and_the_episodes_that_were_cut(run, capsys):
    edit(run, "eval_max_steps", 3)
    found = evaluated(capsys, run, "--episodes", 2)
    assert (found["mean_return"], found["std_return"], found["cut"]) == (3, 0, 2)
    assert rl("eval", run) == 0
    assert "10 of them were cut short" in capsys.readouterr().out
    assert evaluated(capsys, run, "--env-options", "{level: .inf}")["mean_return"] is None


@pytest.mark.parametrize("name", ["os:makedirs", f"{__name__}:makedirs", f"{os.__file__}:makedirs"])
def test_a_run_cannot_name_the_standard_library(name, run, tmp_path, capsys):
    edit(run, "env", name)
    edit(run, "env_options", f"{{name: {tmp_path / 'marker'}}}")
    assert rl("eval", run) == 1
    assert "standard library" in capsys.readouterr().err
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("command", ["eval", "resume", "export", "record", "doctor", "plot", "estimate"])
def test_no_code_refuses_a_run_that_names_any(command, run, capsys):
    assert rl(command, run, "--no-code", *["--dataset", "none"] * (command == "estimate")) == 1
    assert "toy_envs.py:Counting" in capsys.readouterr().err


def test_no_code_opens_a_run_that_names_none(run, tmp_path):
    with pytest.raises(RunError, match="env names"):
        Trainer.load(run, no_code=True)
    plain = train("ppo", env="CartPole-v1", out=tmp_path / "plain", quiet=True, **PPO)
    assert Trainer.load(plain.path, no_code=True).evaluate() == plain.evaluate()


class Hanging(Counting):
    def step(self, action):
        self.taken = getattr(self, "taken", 0) + 1
        time.sleep(60 * (self.taken > 16))
        return super().step(action)


@pytest.mark.parametrize("env", [Hanging, lambda: gymnasium.vector.AsyncVectorEnv([Hanging] * 2)])
def test_a_signal_saves_and_stops_a_run_whose_env_hangs(env, tmp_path, monkeypatch):
    class Interrupt(Callback):
        def on_log(self, trainer, row):
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGTERM]).start()

    monkeypatch.setattr(stopping, "GRACE_SECONDS", 0.2)
    with pytest.raises(Interrupted, match="Saved a checkpoint at step 32"):
        train("ppo", env=env, out=tmp_path, quiet=True, callbacks=[Interrupt()], **PPO)
    assert Trainer.load(tmp_path, env=Counting).run(quiet=True).steps == 64


def test_a_slow_env_ends_in_a_message_that_names_the_time_limit(tmp_path):
    env = gymnasium.vector.AsyncVectorEnv([Hanging] * 2)
    with pytest.raises(RunError, match="worker_timeout"):
        train("ppo", env=env, out=tmp_path, quiet=True, worker_timeout=0.5, **PPO)


def test_an_endless_episode_ends_in_a_message(tmp_path):
    with pytest.raises(RunError, match="Add a time limit"):
        train("reinforce", env="Pendulum-v1", env_options={"max_episode_steps": -1}, num_envs=1, out=tmp_path)
