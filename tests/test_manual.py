"""The code in the READMEs, docs/ and examples/ runs, and the pages' links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")])


def code_of(page):
    """A page's Python blocks in order, except those after `<!-- no-run -->`."""
    blocks = re.findall(r"(<!-- no-run -->\s*)?^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    return "\n".join(code for skipped, code in blocks if not skipped)


def name(path):
    return path.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=name)
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text(code_of(page), "utf-8")
    assert runpy.run_path(str(script), run_name="page")


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_page_links_to_files_that_exist(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("example", ["five_lines.py", "ppo_by_hand.py"])
def test_a_cartpole_example_learns(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / example))
    assert float(re.search(r"Mean return ([\d.]+)", capsys.readouterr().out)[1]) > 150
