"""Markdown from text that was not written as Markdown."""

import html
import re
from collections.abc import Iterable, Sequence

_CODE = r"(`[^`]+`|'[{\[][^']*[}\]]')"


def escaped(text: str) -> str:
    """Help text on one line. What it has in backticks, or quotes as a YAML value, becomes code."""
    parts = re.split(_CODE, " ".join(text.split()))
    return "".join(
        f"`{part.strip('`')}`"
        if index % 2
        else re.sub(r"[\\*_\[\]{}|]", r"\\\g<0>", html.escape(part, False))
        for index, part in enumerate(parts)
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows]) + "\n"
