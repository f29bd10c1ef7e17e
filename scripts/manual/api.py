"""The API reference: a page for each public module, which mkdocstrings fills from the docstrings."""

import inspect
import json
from typing import Any

from .names import HOOKS, documented, modules, objects, private_bases
from .text import escaped, table

_OPERATORS = [f"__{name}__" for name in ("call", "getitem", "setitem", "delitem", "iter", "len", "or")]


def page_of(module: str) -> str:
    return f"reference/api/{module}.md"


def _summary(value: Any) -> str:
    """The first paragraph of a docstring. A constant has only that of its type."""
    has_own = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    return escaped((inspect.getdoc(value) or "").partition("\n\n")[0]) if has_own else ""


def index() -> str:
    rows = [(f"[`{path}`](api/{path}.md)", _summary(module)) for path, module in modules().items()]
    return table(["Module", "What it holds"], rows)


def _entry(path: str, value: Any) -> str:
    """Members without a docstring are left out: they override one that a public base explains."""
    options: dict[str, Any] = {}
    if inspect.isclass(value):
        shown = [*HOOKS.get(value.__name__, ()), *_OPERATORS]
        options["filters"] = ["!^_", *(f"^{name}$" for name in shown)]
        options["inherited_members"] = [
            name
            for base in private_bases(value)
            for name, text in documented(base).items()
            if text and (name in shown or not name.startswith("_"))
        ]
    return f"::: {path}\n    options: {json.dumps(options)}\n"


def pages() -> dict[str, str]:
    found = {}
    for path, module in modules().items():
        inner = [
            (f"[`{name}`]({name}.md)", _summary(each)) for name, each in _within(path, modules()).items()
        ]
        own = _within(path, objects())
        rows = [(f"[`{name.rpartition('.')[2]}`](#{name})", _summary(each)) for name, each in own.items()]
        parts = [f"# {path}\n", f"{inspect.getdoc(module)}\n", table(["Name", "Summary"], inner + rows)]
        found[page_of(path)] = "\n".join([*parts, *(_entry(name, each) for name, each in own.items())])
    return found


def _within(module: str, named: dict[str, Any]) -> dict[str, Any]:
    return {path: value for path, value in named.items() if path.rpartition(".")[0] == module}
