from functools import partial
from types import SimpleNamespace

import pytest
import torch

from rl_buffers import ReplayBuffer
from rl_buffers.ram import free_ram

MACHINE = 10**9


def second_version(folder, limit, usage=300):
    stat = "anon 200\nfile 100\nactive_file 30\ninactive_file 50\n"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": usage, f"{folder}/memory.stat": stat}


def first_version(folder, limit):
    stat = "active_file 1\ntotal_active_file 30\ntotal_inactive_file 50\n"
    files = {"limit_in_bytes": limit, "usage_in_bytes": 300, "stat": stat}
    return {f"memory/{folder}/memory.{name}": text for name, text in files.items()}


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=MACHINE))

    def build(groups, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip() + "\n")
        return tmp_path

    return build


@pytest.mark.parametrize(
    ("groups", "files", "free"),
    [
        (None, {}, MACHINE),
        ("0::/", second_version(".", "max"), MACHINE),
        ("0::/", second_version(".", 1000), 780),
        ("0::/", second_version(".", 100), 0),
        ("0::/job/step", second_version("job", 2000, 1500) | second_version("job/step", 1000), 580),
        ("0::/job/step", second_version("job", 1000) | second_version("job/step", "max"), 780),
        ("5:cpu:/a\n4:memory:/docker/abc\n0::/", first_version(".", 1000), 780),
        ("4:memory:/job", first_version("job", 2**63 - 4096), MACHINE),
    ],
)
def test_free_ram_is_the_least_that_the_machine_or_a_cgroup_leaves(system, groups, files, free):
    assert free_ram(system(groups, files)) == free


def test_a_capacity_beyond_a_containers_limit_is_refused(system, monkeypatch):
    root = system("0::/", second_version(".", 10**8))
    monkeypatch.setattr("rl_buffers.memory.free_ram", partial(free_ram, root))
    with pytest.raises(MemoryError, match=r"needs 0.4 GB, but 0.1 GB of RAM is free"):
        ReplayBuffer(1000).add({"pixels": torch.zeros(100_000)})
