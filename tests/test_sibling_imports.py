"""A package uses only its siblings' public names, so that each can be vendored and upgraded alone."""

import ast
import graphlib
import importlib
from functools import cache
from pathlib import Path

import pytest

SOURCES = {
    path.name: path for path in sorted(Path(__file__).parents[1].glob("packages/*/src/rl_*")) if path.is_dir()
}
# What a subclass of `Env` writes is public, in spite of the underscore.
ENV_METHODS = {
    "_reset",
    "_step",
    "_masked_reset",
    "_seed",
    "_save",
    "_load",
    "_call",
    "_render",
    "_detach",
    "_close",
}


@cache
def nodes(package):
    return [
        node
        for file in SOURCES[package].rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
    ]


def is_public(path):
    """Whether each part after the package's name is in the `__all__` of the module before it."""
    package, *parts = path.split(".")
    owner = importlib.import_module(package)
    for part in parts:
        if not isinstance(owner, type(ast)):
            break
        if part not in getattr(owner, "__all__", ()):
            return False
        owner = getattr(owner, part, None) or importlib.import_module(f"{owner.__name__}.{part}")
    return True


def paths(node):
    """The dotted names that a node imports or spells out."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [ast.unparse(node).partition("(")[0]] if isinstance(node, ast.Attribute) else []


@cache
def members(package):
    """The names that a package's classes define, in their bodies or through `self`."""
    names = set()
    for node in nodes(package):
        if (
            isinstance(node, ast.Attribute)
            and isinstance(node.ctx, ast.Store)
            and ast.unparse(node.value) == "self"
        ):
            names.add(node.attr)
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            targets = getattr(member, "targets", [getattr(member, "target", member)])
            names |= {getattr(target, "id", getattr(target, "name", "")) for target in targets}
    return names


def attribute(node):
    """The attribute that a node reads or writes, also through `getattr` and its like."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
        return getattr(node.args[1], "value", None)
    return node.attr if isinstance(node, ast.Attribute) else None


def private_uses(package):
    siblings = SOURCES.keys() - {package}
    imported = {path for node in nodes(package) for path in paths(node) if path.split(".")[0] in siblings}
    # An object's type is not known here, so a private name is a sibling's if only a sibling defines it.
    foreign = set().union(*(members(each) for each in siblings & {path.split(".")[0] for path in imported}))
    foreign = {
        name for name in foreign - members(package) - {"_fields"} if name[:1] == "_" and name[:2] != "__"
    }
    used = {attribute(node) for node in nodes(package) if isinstance(attribute(node), str)}
    return {path for path in imported if not is_public(path)} | {
        f".{name}" for name in used & foreign - ENV_METHODS
    }


@pytest.mark.parametrize("package", SOURCES)
def test_a_package_uses_only_public_names_of_its_siblings(package):
    assert sorted(private_uses(package)) == []


def imported_modules(file):
    """The files of its own package that a file imports, also just for type checking."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for place in [base] if node.module else [base / alias.name for alias in node.names]:
                yield from (
                    each for each in (place.with_suffix(".py"), place / "__init__.py") if each.exists()
                )


@pytest.mark.parametrize("package", ["rl_specs", "rl_buffers", "rl_envs", "rl_collectors", "rl_objectives"])
def test_a_package_has_no_import_cycle(package):
    imports = {file: set(imported_modules(file)) for file in SOURCES[package].rglob("*.py")}
    assert any(imports.values())
    graphlib.TopologicalSorter(imports).prepare()


def test_private_names_are_told_from_public_ones():
    assert all(map(is_public, ["rl_envs", "rl_envs.Env.step", "rl_envs.transforms.Repeat"]))
    assert not any(
        map(is_public, ["rl_envs.loop", "rl_envs.env.Env", "rl_envs.transforms.history.FrameStack"])
    )
    assert {"_loop", "_require_open"} <= members("rl_envs")
