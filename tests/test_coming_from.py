"""Every name of ours in docs/coming-from.md exists."""

import importlib
import re
from pathlib import Path

from rl_trainers.config import describe
from rl_trainers.registry import ALGORITHMS, find

PUBLIC = """rl_specs rl_buffers rl_buffers.datasets rl_envs rl_envs.transforms rl_collectors rl_llm
rl_llm.conversations rl_llm.engines rl_llm.tasks rl_objectives.functional rl_objectives.losses
rl_objectives.nn rl_trainers rl_trainers.evolution"""


def test_the_names_in_the_last_column_exist():
    page = (Path(__file__).parents[1] / "docs" / "coming-from.md").read_text("utf-8")
    cells = [line.split("|")[-2] for line in page.splitlines() if line.startswith("|")]
    named = set(re.findall(r"`([^`]+)`", " ".join(cells)))
    known = {name for module in PUBLIC.split() for name in importlib.import_module(module).__all__}
    known |= {*ALGORITHMS, *(name for each in ("ppo", "sac", "grpo") for name in describe(find(each).Config))}
    assert len(named) > 100
    assert named - known == set()
