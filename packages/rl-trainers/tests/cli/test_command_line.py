import csv
import json
import os
import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
import pytest

from rl_trainers import Trainer
from rl_trainers.cli import main
from rl_trainers.config.registry import ALGORITHMS
from rl_trainers.config.settings import read_settings

SMALL = ["--num-envs", "2", "--rollout-steps", "16", "--epochs", "1", "--hidden", "8"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*more, env="CartPole-v1"):
    return main(["train", "ppo", "--env", env, "--steps", "64", *SMALL, *more])


def logged_steps(run):
    with open(run / "metrics.csv", newline="") as file:
        return [int(row["steps"]) for row in csv.DictReader(file)]


def test_train_resume_and_eval_share_one_run_folder(tmp_path, capsys):
    run = tmp_path / "my run"
    assert train("--out", str(run), "--log-every", "32") == 0
    printed = capsys.readouterr()
    assert "steps/s" in printed.err
    assert "\x1b" not in printed.err
    assert f"rl eval '{run}'" in printed.out
    assert {"config.yaml", "metrics.csv", "checkpoint", "summary.json"} <= set(os.listdir(run))

    assert main(["resume", str(run), "--steps", "1.28e2"]) == 0
    summary = json.loads((run / "summary.json").read_text())
    assert summary["steps"] == read_settings(run / "config.yaml")["steps"] == 128
    assert summary["train_seconds"] > 0
    assert logged_steps(run) == [32, 64, 96, 128]

    assert main(["resume", str(run)]) == 0
    assert "128 steps already" in capsys.readouterr().out
    assert main(["resume", str(run), "--steps", "10"]) == 0
    assert "128 steps already" in capsys.readouterr().out
    assert read_settings(run / "config.yaml")["steps"] == 128

    assert main(["eval", str(run), "--episodes", "3", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert len(result["returns"]) == 3
    assert result["mean_return"] == pytest.approx(np.mean(result["returns"]))


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert train() == 0
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("━", "64/64 steps", "return", "steps/s", "left"))


def test_runs_without_a_name_get_folders_of_their_own(tmp_path):
    assert train(env="native/CartPole-v1") == train(env="native/CartPole-v1") == 0
    assert sorted(os.listdir("runs")) == ["ppo-native-CartPole-v1-1", "ppo-native-CartPole-v1-2"]


def test_an_existing_folder_is_never_overwritten(tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "notes.txt").write_text("mine")
    assert train("--out", "run") == 1
    assert "already exists" in capsys.readouterr().err
    assert os.listdir("run") == ["notes.txt"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("trian", "Did you mean 'train'"),
        ("train pp0 --env CartPole-v1", "Did you mean 'ppo'"),
        ("train --env CartPole-v1", "Name the algorithm first"),
        ("train ppo", "needs --env"),
        ("train ppo --env CartPol-v1", "CartPole-v1"),
        ("train ppo --env CartPole-v1 --gama 0.9", "Did you mean '--gamma'"),
        ("train ppo --env CartPole-v1 --lr", "--lr needs a value"),
        ("train ppo --env CartPole-v1 --lr fast", "lr is 'fast', but it should be a valid number"),
        ("train ppo --env CartPole-v1 --gamma 1.5", "less than or equal to 1"),
        ("train ppo --env CartPole-v1 --steps 1.5", "steps is 1.5"),
        ("train ppo --env CartPole-v1 --steps -1e3", "greater than or equal to 0"),
        ("train ppo --env CartPole-v1 --memory rnn", "'lstm', 'gru' or 'transformer'"),
        ("train ppo --env CartPole-v1 --device gpu", "Try 'cpu'"),
        ("train ppo --env CartPole-v1 --workers 3", "multiple of workers"),
        ("train ppo --env CartPole-v1 --env-options {wind:3}", "wind"),
        ("train ppo --env CartPole-v1 --config missing.yaml", "missing.yaml"),
        ("train ppo --env probe/TeamCue", "several agents"),
        ("train dqn --env Pendulum-v1", "Try sac"),
        ("train dqn --env CartPole-v1 --hindsight 0.8", "achieved_goal"),
        ("train dqn --env probe/BitFlip --hindsight 0.8 --memory gru", "cannot go with memory"),
        ("eval nowhere --episodes 0", "at least one episode"),
        ("resume nowhere", "not a run folder"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(command, expected, capsys):
    assert main(command.split()) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert expected in message
    assert os.listdir() == []


@pytest.mark.parametrize("words", ["--hidden 32 16", "--hidden 32,16", "--hidden [32,16]", "--hidden=32,16"])
def test_lists_can_be_typed_in_any_usual_way(words):
    assert train("--out", "run", "--steps", "0", "--gae_lambda", "1", *words.split()) == 0
    config = Trainer.load("run").config
    assert (config.hidden, config.gae_lambda) == ((32, 16), 1.0)


def test_help_shows_inherited_lines_with_the_algorithms_own_defaults(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["train", "ppo", "--help"])
    assert stop.value.code == 0
    assert "between rounds of learning. (default: 128)" in " ".join(capsys.readouterr().out.split())


def test_version_names_what_is_installed(capsys):
    assert main(["--version"]) == 0
    assert f"gymnasium {gymnasium.__version__}\n" in capsys.readouterr().out


def test_list_names_every_algorithm_without_importing_torch():
    code = "import sys; from rl_trainers.cli import main; main(['list']); assert 'torch' not in sys.modules"
    listed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert set(ALGORITHMS) <= {line.split()[0] for line in listed.splitlines() if line}


class Breaking(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    steps = 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), np.nan if self.steps > 40 else 1.0, False, self.steps % 5 == 0, {}


def test_a_nan_reward_is_named_and_the_last_checkpoint_is_kept(capsys, monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Breaking-v0", gymnasium.envs.registration.EnvSpec("Breaking-v0", Breaking)
    )
    assert train("--out", "run", "--steps", "500", "--checkpoint-seconds", "1e-9", env="Breaking-v0") == 1
    assert "('next', 'reward') holds nan" in capsys.readouterr().err
    trainer = Trainer.load("run")
    assert trainer.steps == 64
    assert all(weight.isfinite().all() for weight in trainer.algorithm.parameters())


def test_a_diverging_loss_is_named_and_its_weights_are_not_saved(capsys):
    assert train("--out", "run", "--lr", "1e30", "--epochs", "5", env="Pendulum-v1") == 1
    assert "critic_loss is inf on finite data" in capsys.readouterr().err
    assert Trainer.load("run").steps == 0


def start(run, *more):
    command = [sys.executable, "-m", "rl_trainers", "train", "ppo", "--env", "CartPole-v1", "--out", str(run)]
    process = subprocess.Popen(
        [*command, *SMALL, "--steps", "1e9", "--log-every", "32", *more],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    deadline = time.monotonic() + 200
    while not ((run / "metrics.csv").exists() and len((run / "metrics.csv").read_text().splitlines()) > 5):
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            pytest.fail(process.communicate()[1])
        time.sleep(0.05)
    return process


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, "1"), (signal.SIGTERM, "0")])
def test_a_signal_saves_a_checkpoint_and_says_how_to_resume(tmp_path, number, workers, capsys):
    run = tmp_path / "run"
    process = start(run, "--workers", workers)
    try:
        assert main(["resume", str(run)]) == 1
        assert "Another process is training" in capsys.readouterr().err
    finally:
        os.killpg(process.pid, number)  # as a terminal or a batch system does
    message = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    assert f"rl resume {run}" in message
    assert "Traceback" not in message
    assert Trainer.load(run).steps == logged_steps(run)[-1] > 0


def test_a_killed_run_goes_on_from_its_last_checkpoint(tmp_path):
    run = tmp_path / "run"
    process = start(run, "--checkpoint-seconds", "1e-9")
    process.kill()
    process.communicate()
    saved = Trainer.load(run).steps
    assert saved > 0
    assert main(["resume", str(run), "--steps", str(saved + 96)]) == 0
    assert logged_steps(run) == list(range(32, saved + 97, 32))


def test_an_env_that_fails_in_its_first_step_leaves_the_runs_name_free(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Breaking-v0", gymnasium.envs.registration.EnvSpec("Breaking-v0", Breaking)
    )
    monkeypatch.setattr(Breaking, "step", lambda self, action: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("--out", "run", env="Breaking-v0")
    assert train("--out", "run") == 0
