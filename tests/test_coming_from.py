"""Every name of ours in docs/coming-from.md is in the record of what is public."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_names_in_the_last_column_exist():
    page = (ROOT / "docs" / "coming-from.md").read_text("utf-8")
    cells = [line.split("|")[-2] for line in page.splitlines() if line.startswith("|")]
    named = set(re.findall(r"`([^`]+)`", " ".join(cells)))
    record = "\n".join(file.read_text("utf-8") for file in ROOT.glob("tests/public/*.txt"))
    words = re.findall(r"[-\w]+", re.sub(r"(\(|#).*", "", record))
    known = {word[2:].replace("-", "_") if word.startswith("--") else word for word in words}
    assert len(named) > 100
    assert named - known == set()
