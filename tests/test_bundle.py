"""The bundle asks for what its seven packages ask for, and they admit each other's versions."""

from collections import defaultdict

from projects import BUNDLE, ROOT, range_errors, read_projects

PACKAGES = read_projects(ROOT)
WHOLE = PACKAGES.pop(BUNDLE)


def outside(requirements):
    """What is needed from an index, with its range, following the extras of siblings."""
    needs = set()
    for requirement in requirements:
        if sibling := PACKAGES.get(requirement.name):
            needs.update(*(outside(sibling.extras[extra]) for extra in requirement.extras))
        else:
            needs.add(str(requirement))
    return needs


def test_the_bundle_needs_what_the_packages_need():
    wanted = outside(need for package in PACKAGES.values() for need in package.dependencies)
    assert set(map(str, WHOLE.dependencies)) == wanted


def test_the_bundle_has_every_extra():
    wanted = defaultdict(set)
    for package in PACKAGES.values():
        for extra, requirements in package.extras.items():
            wanted[extra] |= outside(requirements) - outside(WHOLE.dependencies)
    assert {extra: set(map(str, needs)) for extra, needs in WHOLE.extras.items()} == wanted


def test_sibling_ranges_admit_the_versions_in_the_tree():
    assert len(PACKAGES) == 7
    assert range_errors(PACKAGES) == []
