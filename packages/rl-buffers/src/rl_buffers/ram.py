"""How much more RAM this process may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# By the controller that /proc/self/cgroup names: the files of the limit and the usage, in versions 2 and 1.
_FILES = {"": ("memory.max", "memory.current"), "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes")}


def free_ram(root: Path = Path("/")) -> int:
    """What the machine has free, or less if a container or a job scheduler sets a limit."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups(root)])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    lines = []
    with suppress(OSError):  # Only Linux has them.
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controller, name in (line.split(":", 2) for line in lines):
        if controller in _FILES:
            # The groups above limit it too, and a container sees its own at the top, whatever its name.
            own = Path(name.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # It is out of sight, or its limit is "max".
                    yield _room(root / "sys/fs/cgroup" / controller / group, controller)


def _room(folder: Path, controller: str) -> int:
    limit, usage = (int((folder / name).read_text()) for name in _FILES[controller])
    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    # Cached files count as used, but make way when memory is needed.
    prefix = "total_" if controller else ""
    cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return max(limit - usage + cached, 0)
