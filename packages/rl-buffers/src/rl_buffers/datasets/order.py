"""The order of files and trials."""

import re


def natural(name: object) -> list[tuple[int, str]]:
    """A sort key that puts `Trial2` before `Trial10`."""
    return [(int(digits or -1), text) for digits, text in re.findall(r"(\d+)|(\D+)", str(name))]
