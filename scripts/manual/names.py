"""The public names, found by following each package's `__all__`."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).parents[2]
PACKAGES = sorted(path.name for path in ROOT.glob("packages/*/src/rl_*/"))
# A subclass of Env writes these, so they are public in spite of their underscore.
HOOKS = {"Env": ("_reset", "_step", "_seed", "_save", "_load", "_render", "_close")}


def _with_submodules(path: str, module: ModuleType) -> Iterator[tuple[str, ModuleType]]:
    yield path, module
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            yield from _with_submodules(f"{path}.{name}", value)


@cache
def modules() -> dict[str, ModuleType]:
    """The packages and their public modules, by the path that users import."""
    return dict(pair for name in PACKAGES for pair in _with_submodules(name, importlib.import_module(name)))


@cache
def objects() -> dict[str, Any]:
    """Every public class, function and constant, by the path that users import."""
    found = {
        f"{path}.{name}": getattr(module, name)
        for path, module in modules().items()
        for name in sorted(module.__all__, key=str.lower)
    }
    return {path: value for path, value in found.items() if not inspect.ismodule(value)}


def public_path(cls: type) -> str | None:
    return next((path for path, value in objects().items() if value is cls), None)


def lineage(cls: type) -> list[type]:
    """`cls` and those of its bases that are ours."""
    return [base for base in cls.__mro__ if base.__module__.split(".")[0] in PACKAGES]


def public_bases(cls: type) -> list[type]:
    """The nearest bases that have an entry of their own in the reference."""
    bases = [base for base in lineage(cls)[1:] if public_path(base)]
    return [base for base in bases if not any(base in other.__mro__[1:] for other in bases)]


def private_bases(cls: type) -> list[type]:
    """The bases that no other entry describes, so that the entry of `cls` has to."""
    described = {ancestor for base in public_bases(cls) for ancestor in base.__mro__}
    return [base for base in lineage(cls)[1:] if base not in described]


def is_public_member(cls: type, name: str) -> bool:
    return not name.startswith("_") or name in HOOKS.get(cls.__name__, ())


@cache
def _definition(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def docstring(value: Any) -> str:
    """The one that is written in a class or function: not inherited, nor made up by a dataclass."""
    return ast.get_docstring(_definition(value)) or ""


def documented(cls: type) -> dict[str, str]:
    """The members that the body of `cls` defines, each with its docstring or "".

    An attribute's docstring is the string under its declaration, or under its assignment in `__init__`.
    """
    body = _definition(cls).body
    found: dict[str, str] = {}
    for method in body:
        if isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef):
            found[method.name] = found.get(method.name) or ast.get_docstring(method) or ""
    constructor = next((each.body for each in body if getattr(each, "name", "") == "__init__"), [])
    for prefix, statements in [("", body), ("self.", constructor)]:
        for statement, following in pairwise([*statements, None]):
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                target = ast.unparse(getattr(statement, "target", None) or statement.targets[0])
                text = getattr(following.value, "value", "") if isinstance(following, ast.Expr) else ""
                for name in re.findall(rf"(?<![\w.]){re.escape(prefix)}(\w+)(?![\w.\[])", target):
                    found[name] = found.get(name) or text
    return found


def parameters(value: Any) -> list[str]:
    """Those of a function or a constructor, with the keywords that `**options` pass on to a base."""
    if getattr(value, "_is_protocol", False):
        return []
    if not inspect.isclass(value):
        signatures = [inspect.signature(value)]
    else:
        constructors = (vars(base).get(name) for base in lineage(value) for name in ("__init__", "__new__"))
        signatures = [inspect.signature(each) for each in constructors if each]
        if hasattr(value, "__dataclass_fields__"):
            signatures = [inspect.signature(value)]
    names: list[str] = []
    for depth, signature in enumerate(signatures):
        found = list(signature.parameters.values())
        names += [
            each.name
            for each in found
            if each.kind != each.VAR_KEYWORD and (depth == 0 or each.kind == each.KEYWORD_ONLY)
        ]
        if not found or found[-1].kind != found[-1].VAR_KEYWORD:
            break
    return [name for name in dict.fromkeys(names) if name not in ("self", "cls", "_cls")]


def mentions(text: str, name: str) -> bool:
    return re.search(rf"\b{re.escape(name)}\b", text, re.I) is not None


def description(cls: type) -> str:
    """The docstring of `cls`, and those of private bases that explain a parameter that it leaves out."""
    text = docstring(cls)
    for base in private_bases(cls):
        missing = [name for name in parameters(cls) if not mentions(text, name)]
        inherited = docstring(base)
        if any(f"`{name}" in inherited or f"{name}:" in inherited for name in missing):
            text += f"\n\n{inherited}"
    return text
