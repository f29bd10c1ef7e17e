"""The code in the READMEs, docs/ and examples/ runs, their commands are valid and their links lead on."""

import argparse
import ast
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from rl_llm.tasks import TaskConfig, make_task
from rl_trainers import Trainer, main
from rl_trainers.evolution import Population

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("packages/*/README.md")])


def fences(page):
    """Each block's mark `<!-- no-run -->`, language, file name and code."""
    pattern = r'(<!-- no-run -->\s*)?^```(\w*)(?: title="(.*?)")?\n(.*?)^```'
    return re.findall(pattern, page.read_text("utf-8"), re.M | re.S)


def blocks(page, languages, *, run=True):
    """A page's blocks in order, without its files: those after `<!-- no-run -->`, or the others."""
    kinds = languages.split("|")
    return [
        code for mark, kind, file, code in fences(page) if kind in kinds and run != bool(mark) and not file
    ]


@pytest.fixture
def readers_folder(page, tmp_path, monkeypatch):
    """A working folder with the examples, and with the files that the page tells its reader to save."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("RL_DATASETS_CACHE", str(tmp_path / "cache"))  # also undoes what a page sets it to
    shutil.copytree(EXAMPLES, "examples")
    for _, _, file, code in fences(page):
        if file:
            Path(file).write_text(code, "utf-8")
    yield tmp_path
    for file in tmp_path.rglob("*.py"):
        if str(tmp_path) in str(getattr(sys.modules.get(file.stem), "__file__", "")):
            del sys.modules[file.stem]


def code_of(page):
    return "\n".join(blocks(page, "python"))


def name(path):
    return path.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=name)
def test_a_page_runs(page, readers_folder):
    script = readers_folder / "page.py"
    script.write_text(code_of(page), "utf-8")
    assert runpy.run_path(str(script), run_name="page")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_page_links_to_files_and_headings_that_exist(page):
    for file, heading in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists()
        assert not heading or heading in anchors(target)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python", run=False)], ids=name)
def test_code_that_cannot_run_here_imports_our_names_as_they_are(page):
    nodes = [node for code in blocks(page, "python", run=False) for node in ast.walk(ast.parse(code))]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rl_"):
            exec(ast.unparse(node), {})


def commands_of(page):
    lines = "\n".join(blocks(page, "|sh|bash")).replace("\\\n", " ")
    found = re.findall(r"(?:^|&& )(?:\S*/)?(?:rl|torchrun .* -m rl_trainers) ([^&\n]*)", lines, re.M)
    return [shlex.split(command, comments=True) for command in found]


class Accepted(Exception):
    """The arguments were found valid, and the work would start."""


@pytest.mark.parametrize(
    "page", [p for p in PAGES if commands_of(p) and p.stem != "tutorial-reach"], ids=name
)
def test_the_commands_of_a_page_have_valid_flags_and_settings(page, readers_folder, monkeypatch, capsys):
    """They would take hours, so each is stopped once its arguments are checked."""

    def accept(*arguments, **options):
        raise Accepted

    parse = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda *given: accept(parse(*given)))
    monkeypatch.setattr(Trainer, "__init__", accept)
    monkeypatch.setattr(Population, "__init__", accept)
    monkeypatch.setattr("rl_trainers.algorithms.language.memory.require_memory", accept)
    for words in commands_of(page):
        with pytest.raises(Accepted):
            pytest.fail(f"rl {shlex.join(words)} gave {main(words)}: {capsys.readouterr().err}")


@pytest.mark.parametrize("page", [ROOT / "docs/tutorial.md"], ids=name)
def test_the_tutorial_gives_a_policy_that_holds_the_temperature(page, readers_folder, capsys):
    for words in commands_of(page):
        assert main(words) == 0, words
    printed = capsys.readouterr().out
    assert float(re.findall(r"Mean return (-[\d.]+)", printed)[-1]) > -15  # Untrained: -230.
    verdict, _, layout, _ = blocks(page, "text")
    assert verdict in printed
    assert layout in printed
    runpy.run_path("thermostat.py")
    cold, right, warm = map(float, re.findall(r"power ([\d.]+)", capsys.readouterr().out))
    # The room loses 0.05 * (21 - 5) degrees in a step, and full power adds 2.
    assert (cold, right, warm) == pytest.approx((1, 0.4, 0), abs=0.15)

    room = Path("room.py").read_text("utf-8")
    Path("swapped.py").write_text(
        room.replace("reward, terminated, truncated", "reward, truncated, terminated")
    )
    assert main(["doctor", "--env", "swapped.py:Room"]) == 1


@pytest.mark.parametrize("page", [ROOT / "docs/tutorial-reach.md"], ids=name)
def test_the_second_tutorial_reaches_its_goals_without_sensing_the_wind(
    page, readers_folder, monkeypatch, capsys
):
    monkeypatch.chdir("examples/reach")
    for words in commands_of(page):
        assert main(words + ["--parallel", "0"] * (words[0] == "sweep")) == 0, words
    printed = capsys.readouterr().out
    best, _, heavy = map(float, re.findall(r"episodes: is_success ([\d.]+)", printed))
    assert min(best, heavy) >= 0.8
    assert re.findall(r"input +observation\.(\w+)", printed) == ["to_goal", "velocity"]
    exec(blocks(page, "python", run=False)[0], {})


@pytest.mark.parametrize("page", sorted(ROOT.glob("packages/*/README.md")), ids=name)
def test_a_package_has_no_link_that_fails_on_an_index_and_names_pages_that_exist(page):
    assert re.findall(r"\]\((?!https://)[^)]*\)", prose(page)) == []
    assert all((ROOT / file).exists() for file in re.findall(r"`(docs/[\w-]+\.md)`", prose(page)))


def test_the_yaml_of_the_training_page_is_a_valid_config(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("".join(blocks(ROOT / "docs/training.md", "yaml")))
    config = Trainer.create("ppo", config=file, out=tmp_path / "run").config
    assert (config.steps, config.schedules["epochs"]) == (10**6, {100_000: 10, 200_000: 4})


# The mean return that each must beat. Random play gets 22 in CartPole, and -0.4 in the example's own env.
SCRIPTS = {
    "five_lines.py": 150,
    "ppo_by_hand.py": 150,
    "dqn_with_buffer.py": 150,
    "pqn.py": 100,
    "munchausen.py": 100,
    "own_env.py": 0.5,
    "torchrl_collector.py": 60,
}


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(path.name, marks=[pytest.mark.parity] * path.name.startswith("torchrl"))
        for path in sorted(EXAMPLES.glob("*.py"))
    ],
)
def test_an_example_learns(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    sys.modules.pop(Path(script).stem, None)
    assert float(re.search(r"Mean return (-?[\d.]+)", capsys.readouterr().out)[1]) > SCRIPTS[script]


def test_the_language_example_rewards_short_right_replies():
    folder = EXAMPLES / "words"
    task = make_task(TaskConfig(task=str(folder / "prompts.jsonl"), reward=f"{folder / 'reward.py'}:score"))
    assert (len(task.train), len(task.held_out)) == (24, 6)
    replies = ["Apple", "The word is apple.", "pear", ""]
    assert [task.reward(completion=reply, word="apple") for reply in replies] == [1, 0.25, 0, 0]
