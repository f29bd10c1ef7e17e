"""What is public stays so, the manual uses nothing else, and the checker finds planted breaks."""

import argparse
import ast
import importlib
import re
import sys
from pathlib import Path

import pytest
from public_surface import PACKAGES, _arguments, breaks, of_module, parsed, present, record, recorded, written

ROOT = Path(__file__).parents[1]
LIBRARY = """
from dataclasses import dataclass

__all__ = ["Buffer", "Options", "Sliced", "mean"]

def mean(values, /, weights=None, scale=1.0, *, mask=None): ...

@dataclass
class Options:
    size: int
    seed: int = 0

class _Base:
    def __init__(self, *, device="cpu"):
        self.count, self._hidden = 0, 0

    def close(self): ...

class Buffer(_Base):
    def __init__(self, capacity, **options): ...

    def __len__(self): ...

    @property
    def full(self): ...

class Sliced(Buffer): ...
"""


@pytest.fixture(scope="module")
def surfaces():
    return present()


def test_nothing_public_is_broken(surfaces):
    found = [each for name, new in surfaces.items() for each in breaks(parsed(recorded(name)), new)]
    assert not found, "\n".join(["These break users' code. Keep the old form working:", *found])


def test_additions_are_recorded(surfaces):
    behind = [name for name, surface in surfaces.items() if parsed(recorded(name)) != surface]
    assert not behind, (
        f"The record of {behind} is behind. If what is new has to be public for good, run "
        "`python tests/public_surface.py` and commit tests/public. Otherwise give it an underscore."
    )


def mentioned(text):
    yield from re.findall(r"(?<![\w/])rl_[a-z]+(?:\.\w+)+", text)
    for statement in re.findall(r"^ *(from rl_\S+ import (?:\([^)]*\)|.*))", text, re.M):
        node = ast.parse(statement).body[0]
        yield from (f"{node.module}.{each.name}" for each in node.names)


def test_the_manual_and_the_examples_use_only_what_is_public(surfaces):
    modules = {owner: members for name in PACKAGES for owner, members in surfaces[name].items()}
    files = [ROOT / "README.md", *ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/**/*.md")]
    private = []
    for file in [*files, *ROOT.glob("examples/**/*.py")]:
        for path in mentioned(file.read_text("utf-8")):
            parts = path.split(".")
            steps = [(".".join(parts[:place]), parts[place]) for place in range(1, len(parts))]
            if any(module in modules and name not in modules[module] for module, name in steps):
                private.append(f"{file.name}: {path}")
    assert private == []


@pytest.fixture
def surface_of(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def build(old="", new=""):
        assert old in LIBRARY
        (tmp_path / "planted.py").write_text(LIBRARY.replace(old, new) if old else LIBRARY)
        importlib.invalidate_caches()
        try:
            return of_module(importlib.import_module("planted"))
        finally:
            del sys.modules["planted"]

    return build


def test_a_record_lists_shared_members_once_and_reads_back(surface_of):
    surface = surface_of()
    assert "Buffer, Sliced:\n    .count .full\n    .__len__()\n    .close()\n" in written(surface)
    assert "Sliced(capacity, *, device='cpu', **options)" in written(surface)
    assert parsed(written(surface)) == surface


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (', "mean"]', "]", "planted mean is gone"),
        ("Sliced", "Cut", "planted Sliced is gone"),
        ("mask=", "valid=", "planted mean: mask is gone"),
        ("weights=None, scale=1.0", "scale=1.0, weights=None", "weights is no longer positional argument 2"),
        ("scale=1.0, *,", "*, scale=1.0,", "scale is no longer positional argument 3"),
        ("/, weights=None,", "weights=None, /,", "weights is gone"),
        ("mask=None", "mask=None, dim", "dim is new and required"),
        ("mask=None", "mask", "mask has lost its default"),
        ("scale=1.0", "scale=2.0", "the default of scale was 1.0, and is 2.0"),
        ("seed: int = 0", "name: str = ''\n    seed: int = 0", "seed is no longer positional argument 2"),
        ("seed: int = 0", "", "Options .seed is gone"),
        ('device="cpu"', 'place="cpu"', "planted Sliced: device is gone"),
        (", **options", "", "planted Buffer: **options is gone"),
        ("self.count", "self.size", "Sliced .count is gone"),
        ("def close(self)", "def close(self, now)", "Sliced .close: now is new and required"),
        ("__len__", "_length", "Buffer .__len__ is gone"),
        ("@property", "", "Buffer .full now has to be called"),
    ],
)
def test_a_planted_break_is_found(surface_of, old, new, reason):
    found = list(breaks(parsed(written(surface_of())), surface_of(old, new)))
    assert any(reason in each for each in found), found


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("values, /", "numbers, /"),
        ("scale=1.0", "scale: float = 1.0, shift=0.0"),
        ("*, mask=None", "mask=None"),
        ("size: int", "size: int = 1"),
        ("self._hidden", "self.shown"),
        ("_Base", "_Other"),
    ],
)
def test_a_compatible_change_is_no_break(surface_of, old, new):
    assert list(breaks(surface_of(), surface_of(old, new))) == []


def command(*arguments):
    parser = argparse.ArgumentParser(add_help=False)
    for name, options in arguments:
        parser.add_argument(name, **options)
    return {"rl": _arguments(parser)}


RUN, OUT, AXIS = ("run", {}), ("--out", {}), ("--x", {"choices": ["steps", "time"]})


@pytest.mark.parametrize(
    ("arguments", "reasons"),
    [
        ([RUN, AXIS, ("--output", {})], ["rl --out is gone"]),
        ([RUN, AXIS, ("--out", {"required": True})], ["rl --out is now required"]),
        ([RUN, OUT, ("--x", {"choices": ["steps"]})], ["rl --x=time is gone"]),
        ([RUN, OUT, AXIS, ("file", {})], ["rl arguments: file is new and required"]),
        ([("folder", {}), OUT, AXIS, ("file", {"nargs": "?"}), ("--json", {})], []),
    ],
)
def test_a_planted_break_of_a_command_is_found(arguments, reasons):
    assert list(breaks(parsed(written(command(RUN, OUT, AXIS))), command(*arguments))) == reasons


def test_a_break_is_recorded_only_on_request_and_aloud(tmp_path, capsys):
    record({"rl": command(RUN)}, tmp_path)
    record({"rl": command(RUN, OUT)}, tmp_path)
    with pytest.raises(SystemExit, match="--out is gone"):
        record({"rl": command(RUN)}, tmp_path)
    assert "--out" in recorded("rl", tmp_path)
    record({"rl": command(RUN)}, tmp_path, allow_breaks=True)
    assert "Recorded a break: rl --out is gone" in capsys.readouterr().out
    assert "--out" not in recorded("rl", tmp_path)
