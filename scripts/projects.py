"""The seven packages and the bundle, as their pyproject.toml files describe them."""

import tomllib
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
BUNDLE = "rl-layers"


@dataclass(frozen=True)
class Project:
    folder: Path
    name: str
    version: str
    dependencies: list[Requirement]
    extras: dict[str, list[Requirement]]

    @property
    def requirements(self) -> list[Requirement]:
        """Those of the extras too."""
        return list(chain(self.dependencies, *self.extras.values()))

    @property
    def tag(self) -> str:
        return f"{self.name}-v{self.version}"


def read_projects(root: Path) -> dict[str, Project]:
    """By name, each after all that it may need, and the bundle last. That is the order of upload."""
    packages = {each.name: each for each in map(_read, sorted(root.glob("packages/*/pyproject.toml")))}
    needs = {
        name: [each.name for each in package.requirements if each.name in packages and each.name != name]
        for name, package in packages.items()
    }
    order = TopologicalSorter(needs).static_order()
    return {name: packages[name] for name in order} | {BUNDLE: _read(root / "pyproject.toml")}


def _read(file: Path) -> Project:
    table = tomllib.loads(file.read_text("utf-8"))["project"]
    needs = _parse(table.get("dependencies", []))
    extras = {name: _parse(texts) for name, texts in table.get("optional-dependencies", {}).items()}
    return Project(file.parent, canonicalize_name(table["name"]), table["version"], needs, extras)


def _parse(texts: list[str]) -> list[Requirement]:
    requirements = list(map(Requirement, texts))
    for requirement in requirements:
        requirement.name = canonicalize_name(requirement.name)
    return requirements


def range_errors(projects: dict[str, Project]) -> list[str]:
    """A sentence for each range that leaves out a sibling's version."""
    return [
        f"{project.name} needs {need}, but the tree holds {sibling.name} {sibling.version}."
        for project in projects.values()
        for need in project.requirements
        if (sibling := projects.get(need.name))
        and not need.specifier.contains(sibling.version, prereleases=True)
    ]


def with_siblings(projects: dict[str, Project], name: str) -> set[str]:
    """This project, and the siblings that it needs without any extra."""
    siblings = [each.name for each in projects[name].dependencies if each.name in projects]
    return {name}.union(*(with_siblings(projects, sibling) for sibling in siblings))
