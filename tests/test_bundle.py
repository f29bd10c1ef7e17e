"""The bundle asks for what its seven packages ask for, and they admit each other's versions."""

import tomllib
from collections import defaultdict
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]


BUNDLE = project(ROOT)
PACKAGES = {each["name"]: each for each in map(project, ROOT.glob("packages/rl-*"))}


def outside(requirements):
    """The names of what is needed from an index, following siblings and their extras."""
    names = set()
    for requirement in map(Requirement, requirements):
        if sibling := PACKAGES.get(requirement.name):
            names |= outside(sibling["dependencies"])
            for extra in requirement.extras:
                names |= outside(sibling["optional-dependencies"][extra])
        else:
            names.add(requirement.name)
    return names


def test_the_bundle_needs_what_the_packages_need():
    assert outside(BUNDLE["dependencies"]) == outside(PACKAGES)


def test_the_bundle_has_every_extra():
    wanted = defaultdict(set)
    for package in PACKAGES.values():
        for extra, requirements in package.get("optional-dependencies", {}).items():
            wanted[extra] |= outside(requirements) - outside(PACKAGES)
    extras = BUNDLE["optional-dependencies"]
    assert {extra: outside(names) - outside(PACKAGES) for extra, names in extras.items()} == wanted


def test_sibling_ranges_admit_the_versions_in_the_tree():
    named = [
        Requirement(text)
        for package in PACKAGES.values()
        for texts in (package["dependencies"], *package.get("optional-dependencies", {}).values())
        for text in texts
    ]
    siblings = [requirement for requirement in named if requirement.name in PACKAGES]
    assert siblings
    assert [each for each in siblings if PACKAGES[each.name]["version"] not in each.specifier] == []
