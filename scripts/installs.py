"""Installs the last commit in every way that the manual offers, each in a clean environment, and uses it.

python scripts/installs.py [WORD ...]    # only the cases whose name holds one of these words
"""

import json
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from distributions import build
from environments import Environment
from projects import BUNDLE, ROOT, read_projects, with_siblings

SCRIPTS = Path(__file__).resolve().parent
STANDALONE = ("rl-buffers", "rl-objectives")
TORCH_VERSIONS = ("2.13", "2.14")


class Installs:
    def __init__(self, work: Path) -> None:
        self.work, self.clone = work, work / "clone"
        subprocess.run(["git", "clone", "--quiet", ROOT, self.clone], check=True)
        self.url = f"git+{self.clone.as_uri()}"
        self.projects = read_projects(self.clone)
        self._wheels: dict[str, Path] = {}

    def cases(self) -> dict[str, Callable[[Path], object]]:
        """Each takes an empty folder to work in."""
        packages = [name for name in self.projects if name != BUNDLE]
        return {
            "bundle-path": lambda folder: self.trains(self.clone, folder),
            "bundle-wheel": lambda folder: self.trains(self.wheel(BUNDLE), folder),
            "bundle-git": lambda folder: self.trains(self.url, folder),
            **{f"{name}-wheel": partial(self.from_wheel, name) for name in packages},
            **{f"{name}-git": partial(self.from_git, name) for name in STANDALONE},
            **{f"{name}-vendored": partial(self.vendored, name) for name in STANDALONE},
            **{f"torch-{version}": partial(self.beside_torch, version) for version in TORCH_VERSIONS},
        }

    def trains(self, source: str | Path, folder: Path) -> None:
        env = self.holding(folder, source)
        env.run(
            "rl", "train", "ppo", "--env", "CartPole-v1", "--steps", "20000", "--seed", "0", "--out", "run"
        )
        mean = json.loads(env.run("rl", "eval", "run", "--episodes", "5", "--json"))["mean_return"]
        print(f"Mean return {mean}")
        assert mean > 100, "The agent did not learn. Random actions get about 22."

    def from_wheel(self, name: str, folder: Path) -> None:
        env = self.holding(folder, *map(self.wheel, with_siblings(self.projects, name)))
        self.runs_example(name, env)
        if name == "rl-trainers":
            assert "ppo" in env.run("rl", "list")

    def from_git(self, name: str, folder: Path) -> None:
        self.runs_example(name, self.holding(folder, f"{self.url}#subdirectory=packages/{name}"))

    def vendored(self, name: str, folder: Path) -> None:
        env = self.holding(folder, self.wheel(name))
        env.install("--no-deps", "--target", "host/_vendor", self.wheel(name))
        (folder / "host" / "__init__.py").touch()
        env.run("python", SCRIPTS / "vendored_example.py", name.replace("-", "_"), self.readme(name))

    def beside_torch(self, version: str, folder: Path) -> None:
        """The one wheel of rl-buffers, with this torch."""
        env = Environment(folder, like=self.base if _torch_of(self.base).startswith(f"{version}.") else None)
        env.install(f"torch=={version}.*", self.wheel("rl-buffers"))
        print(f"torch {_torch_of(env)}")
        self.runs_example("rl-buffers", env)

    def runs_example(self, name: str, env: Environment) -> None:
        print(env.run("python", SCRIPTS / "readme_example.py", self.readme(name)), end="")

    def readme(self, name: str) -> Path:
        return self.projects[name].folder / "README.md"

    def wheel(self, name: str) -> Path:
        if name not in self._wheels:
            self._wheels[name] = build(self.projects[name], self.work / "dist" / name)
        return self._wheels[name]

    def holding(self, folder: Path, *sources: str | Path) -> Environment:
        env = Environment(folder, like=self.base)
        env.install(*sources)
        return env

    @cached_property
    def base(self) -> Environment:
        """Holds only what every project declares, so it hides no missing dependency."""
        shared = set.intersection(*(set(map(str, each.dependencies)) for each in self.projects.values()))
        env = Environment(self.work / "base")
        env.install("--constraint", self.clone / "constraints.txt", *shared)
        # The bytecode that this leaves is linked along with the source.
        env.run("python", "-c", "import tensordict, torch; torch.optim.Adam([torch.zeros(1)])")
        return env


def _torch_of(env: Environment) -> str:
    return env.run("python", "-c", "from importlib.metadata import version; print(version('torch'))").strip()


def main(words: list[str]) -> None:
    failed = []
    with tempfile.TemporaryDirectory(prefix="rl-installs-") as work:
        cases = Installs(Path(work).resolve()).cases()
        if unknown := [word for word in words if not any(word in name for name in cases)]:
            raise SystemExit(f"No case's name holds {unknown[0]!r}. The cases are {', '.join(cases)}.")
        chosen = [name for name in cases if not words or any(word in name for word in words)]
        for name in chosen:
            print(f"\n== {name}", flush=True)
            folder = Path(work, name).resolve()
            try:
                cases[name](folder)
            except (Exception, SystemExit):
                traceback.print_exc()
                failed.append(name)
            shutil.rmtree(folder, ignore_errors=True)
    print(f"\n{len(chosen) - len(failed)} passed, {len(failed)} failed")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
