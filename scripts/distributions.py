"""Builds a project's sdist and, from that, its wheel, and holds both to the files that git tracks."""

import shutil
import subprocess
import sys
import tarfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

from projects import Project


def build(project: Project, out: Path) -> Path:
    """Fills `out` anew, and returns the wheel."""
    shutil.rmtree(out, ignore_errors=True)
    subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", out, project.folder], check=True)
    (sdist,), (wheel,) = out.glob("*.tar.gz"), out.glob("*.whl")
    tracked = set(git(project.folder, "ls-files", "-z").split("\0")) - {""}
    if errors := sdist_errors(sdist, tracked) + wheel_errors(wheel, tracked):
        raise SystemExit("\n".join(errors))
    return wheel


def git(folder: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=folder, encoding="utf-8")


def sdist_errors(sdist: Path, tracked: set[str]) -> list[str]:
    with tarfile.open(sdist) as archive:
        held = {member.name.partition("/")[2] for member in archive if member.isfile()}
    # Hatchling adds the repository's .gitignore.
    return _differences(sdist, held - {".gitignore"}, (tracked | {"PKG-INFO"}) - {".gitignore"})


def wheel_errors(wheel: Path, tracked: set[str]) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        held = {_general(name) for name in archive.namelist() if not name.endswith("/")} - {""}
    sources = [name for name in tracked if name.startswith("src/") or fnmatch(name, "packages/*/src/*")]
    wanted = {name.partition("src/")[2] for name in sources}
    wanted |= {f"{name.partition('/')[0]}/py.typed" for name in wanted} | {"LICENSE"}
    if "rl_buffers/py.typed" in wanted:
        wanted.add("rl_buffers/_core")
    if "rl_trainers/py.typed" in wanted:
        wanted.add("rl_trainers/capture/_executor")
    return _differences(wheel, held, wanted)


def _general(name: str) -> str:
    """A wheel's file without what depends on version or platform. Other metadata than licences has none."""
    if ".dist-info/" in name:
        return name.partition(".dist-info/licenses/")[2]
    return name.partition(".")[0] if name.endswith((".so", ".pyd")) else name


def _differences(archive: Path, held: set[str], wanted: set[str]) -> list[str]:
    missing = [f"{archive.name} lacks {name}." for name in sorted(wanted - held)]
    return missing + [
        f"{archive.name} holds {name}, which git does not track." for name in sorted(held - wanted)
    ]
