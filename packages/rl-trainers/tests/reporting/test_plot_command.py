import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.image import imread
from scipy import stats

from rl_trainers.cli import main
from rl_trainers.reporting.curves import interquartile_mean, summarise


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_run(tmp_path):
    def write(name, returns, **settings):
        folder = tmp_path / "runs" / name
        folder.mkdir(parents=True)
        settings = {"algorithm": "ppo", "env": "Toy", "lr": 0.1} | settings
        (folder / "config.yaml").write_text("".join(f"{key}: {value}\n" for key, value in settings.items()))
        rows = [f"{100 * number},{value},1\n" for number, value in enumerate(returns, 1)]
        (folder / "metrics.csv").write_text("steps,return,loss\n" + "".join(rows))
        return folder

    return write


def texts(path):
    return [element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


@pytest.mark.parametrize("runs", [1, 3, 4, 5, 10])
def test_the_interquartile_mean_is_scipys_trimmed_mean(runs):
    values = np.random.default_rng(0).normal(size=(6, runs))
    np.testing.assert_allclose(interquartile_mean(values), stats.trim_mean(values, 0.25, axis=-1))


def test_the_interval_is_scipys_percentile_bootstrap():
    scores = np.random.default_rng(1).normal(10, 2, 20)
    curve = summarise([(np.array([1.0]), np.array([score])) for score in scores], 100)
    expected = stats.bootstrap(
        (scores,), lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", random_state=0
    ).confidence_interval
    assert (curve.low[0], curve.high[0]) == pytest.approx(expected, abs=0.08)


def test_runs_that_log_at_different_steps_meet_on_one_grid():
    dense, sparse = np.arange(0.0, 2001), np.arange(100.0, 1001, 300)
    curve = summarise([(dense, 2 * dense), (sparse, 4 * sparse)], 10)
    np.testing.assert_allclose(curve.x, np.arange(100, 1001, 100))
    np.testing.assert_allclose(curve.middle, 3 * curve.x)


def test_seeds_form_one_curve_and_settings_tell_curves_apart(write_run, capsys):
    for seed, last in enumerate([1, 4, 6, 1000]):
        write_run(f"fast/{seed}", [0, "", last], seed=seed)
    write_run("slow", [0, 1, 2], lr=0.01)
    write_run("other", [7], env="Maze", algorithm="dqn")
    assert main(["plot", "runs", "runs/slow", "--out", "new/curves.svg"]) == 0
    assert "Toy, ppo lr=0.1: return 5 (1 to 1,000, 4 runs) at 300 steps." in capsys.readouterr().out
    legend = {"ppo lr=0.1 (4 runs)", "ppo lr=0.01 (1 run)", "dqn (1 run)"}
    assert legend | {"Toy", "Maze"} <= set(texts("new/curves.svg"))
    assert main(["plot", "runs", "--by", "--out", "joined.svg"]) == 0
    assert "ppo (5 runs)" in texts("joined.svg")


def test_a_curve_ends_with_its_shortest_run_and_says_so(write_run, capsys):
    write_run("short", [1, 2], seed=0)
    write_run("long", [1, 4, 9, 9], seed=1)
    assert main(["plot", "runs"]) == 0
    printed = capsys.readouterr().out
    assert "return 3 (2 to 4, 2 runs) at 200 steps" in printed
    assert "the longest reaches 400" in printed
    blue = np.abs(imread("curves.png")[..., :3] * 255 - [0x00, 0x72, 0xB2]).sum(-1) < 3
    assert blue.sum() > 500


def test_a_population_stands_for_its_best_member(write_run, tmp_path, capsys):
    for name, last in {"best": 9, "members/3-0": 9, "members/3-1": 2}.items():
        write_run(f"many/{name}", [1, last])
    (tmp_path / "runs/many/evolution.yaml").touch()
    assert main(["plot", "runs"]) == 0
    assert "Toy, ppo: return 9 at 200 steps." in capsys.readouterr().out


def test_users_text_stays_text(write_run):
    write_run("a", [1, 2], env="'<b>$x^$ & \\frac'", algorithm="_mine")
    assert main(["plot", "runs", "--out", "c.svg", "--title", "$5 to $6\x07"]) == 0
    assert {"<b>$x^$ & \\frac", "_mine (1 run)", "$5 to $6"} <= set(texts("c.svg"))


def test_a_spreadsheets_file_and_a_half_written_line_are_read(write_run, capsys):
    metrics = write_run("a", []) / "metrics.csv"
    metrics.write_bytes(b"\xef\xbb\xbfsteps,return,loss\r\n200,8,1\r\n100,5,1\r\n,,\r\n300,1")
    assert main(["plot", "runs"]) == 0
    assert "return 8 at 200 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "content", "message"),
    [
        (["--metric", "retrun"], None, "Did you mean 'return'"),
        (["--by", "rl"], None, "Unknown setting 'rl'"),
        (["--out", "runs/a/metrics.csv"], None, "ends in .png or .svg"),
        (["--points", "1e9"], None, "between 2 and 2,000"),
        (["nowhere"], None, "nowhere holds no run"),
        ([], "steps;return\n1;2,5\n", "has semicolons between its cells"),
        ([], "step,return\n1,2\n", "one of them `steps`"),
        ([], "steps,return\n1,2\n2,high\n", "line 3: could not convert string to float: 'high'"),
        ([], "steps\n", "no row yet"),
    ],
)
def test_bad_input_is_named_and_an_earlier_picture_stays(
    write_run, tmp_path, capsys, words, content, message
):
    run = write_run("a", [1, 2])
    if content:
        (run / "metrics.csv").write_text(content)
    (tmp_path / "curves.png").write_text("earlier")
    assert main(["plot", "runs", *words]) == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "curves.png").read_text() == "earlier"


def test_a_seed_without_the_metric_is_not_silently_dropped(write_run, capsys):
    write_run("a", [1, 2], seed=0)
    write_run("b", ["", ""], seed=1)
    assert main(["plot", "runs"]) == 1
    assert "b has logged no return" in capsys.readouterr().err


def test_plotting_and_the_tools_help_import_no_torch(write_run):
    write_run("a", [1, 2])
    script = """
import contextlib, sys
from rl_trainers.cli import main
for command in ("plot", "eval", "export", "doctor", "evolve"):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
main(["--help"])
sys.exit(main(["plot", "runs"]) or "torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
