"""Runs the Python blocks of a README with what is installed: `python readme_example.py README.md`."""

import re
import sys
from pathlib import Path


def example(readme: Path) -> str:
    pattern = r"(<!-- no-run -->\s*)?^```python\n(.*?)^```"
    blocks = re.findall(pattern, readme.read_text("utf-8"), re.M | re.S)
    if code := "\n".join(code for skipped, code in blocks if not skipped):
        return code
    raise SystemExit(f"{readme} has no Python block to run.")


if __name__ == "__main__":
    exec(example(Path(sys.argv[1])), {"__name__": "__main__"})
