"""What a check says."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "note", "problem", "skipped"]
    """A note is something unusual that may well be meant."""
    text: str
