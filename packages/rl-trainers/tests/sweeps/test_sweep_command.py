"""Grids and searches, in an env whose return is four times its option `level`."""

import csv

import pytest
from toy_envs import Counting, named, rl

from rl_trainers import Trainer

TINY = ["--env", named(Counting), "--steps", 32, "--num-envs", 2, "--rollout-steps", 8, "--hidden", 8]
HERE = ["--parallel", 0, "--out", "sweep"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def results():
    with open("sweep/results.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_a_grid_has_a_row_for_each_run_and_does_only_what_is_unfinished(tmp_path, capsys):
    grid = ["sweep", "ppo", "a2c", *TINY, "--env-options.level", 1, 2, *HERE, "--seed", 1, 2]
    assert rl(*grid) == 0
    found = sorted((row["algorithm"], row["seed"], float(row["eval_return"])) for row in results())
    assert found == [(name, seed, score) for name in ("a2c", "ppo") for seed in "12" for score in (4, 8)]
    assert "8 to 8" in capsys.readouterr().out
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("sweep/*/metrics.csv")}
    assert rl(*grid, 3) == 0
    assert len(results()) == 12
    assert written == {path: path.stat().st_mtime_ns for path in written}


def test_a_failed_run_stops_no_other_and_its_error_stays_text(tmp_path, capsys):
    (tmp_path / "grid.yaml").write_text(
        "algorithm: ppo\nsteps: 32\nrollout_steps: 4\ngrid: {env: ['=1+1', CartPole-v1], lr: [1e-3, 1e-4]}"
    )
    assert rl("sweep", "grid.yaml", "--out", "sweep", "--parallel", 2) == 1
    assert (
        sorted((row["env"], row["status"]) for row in results())
        == [("'=1+1", "failed")] * 2 + [("CartPole-v1", "done")] * 2
    )
    assert "2 failed" in capsys.readouterr().err


def test_a_search_prunes_confirms_on_fresh_seeds_and_writes_a_config(capsys):
    pytest.importorskip("optuna")
    search = ["--ranges", "{env_options.level: [1.0, 5.0]}", "--rungs", 2, "--confirm", 2]
    assert rl("sweep", "a2c", *TINY, *search, "--trials", 10, *HERE) == 0, capsys.readouterr().err
    rows = results()
    assert "pruned" in {row["status"] for row in rows}
    assert [row["seed"] for row in rows if not row["trial"]] == ["1000", "1001"]
    best = max(float(row["env_options.level"]) for row in rows)
    assert Trainer.create("a2c", config="sweep/best.yaml").config.env_options == {"level": best}
    assert rl("sweep", "a2c", *TINY, *search, "--trials", 11, *HERE) == 0
    assert {row["trial"] for row in results()} == {"", *map(str, range(11))}


def test_runs_go_to_submitits_local_executor():
    pytest.importorskip("submitit")
    slurm = ["--parallel-backend", "slurm", "--slurm-options", "{cluster: local}"]
    assert rl("sweep", "a2c", *TINY, "--seed", 1, 2, *slurm, "--out", "sweep") == 0
    assert [(row["status"], float(row["eval_return"])) for row in results()] == [("done", 4)] * 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--lr", -1], "lr is -1"),
        (["--lrr", 1], "Did you mean 'lr'"),
        (["--metric", "reward"], "Unknown metric"),
    ],
)
def test_a_mistake_is_named(words, cause, capsys):
    assert rl("sweep", "a2c", *TINY, *words, *HERE) == 1
    assert cause in capsys.readouterr().err
