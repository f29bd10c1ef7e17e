"""Records what is public in tests/public/, and tells an addition from a break.

    python tests/public_surface.py [--allow-breaks]

A surface maps each owner (a module, a class, a command or an algorithm) to its members, and each member to
its parameters, or to "" if it is not called. A record lists a member once, under all the owners that have it.
"""

import argparse
import ast
import contextlib
import dataclasses
import functools
import importlib
import inspect
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Literal, get_args, get_origin

from rl_trainers.cli import COMMANDS
from rl_trainers.config.base import describe
from rl_trainers.config.registry import ALGORITHMS, find
from rl_trainers.evolution.config import with_evolution

RECORDS = Path(__file__).with_name("public")
PACKAGES = sorted(path.name for path in Path(__file__).parents[1].glob("packages/*/src/rl_*/"))
# What a subclass of Env writes. They have an underscore because a caller has no business with them.
HOOKS = {"Env": ["_reset", "_step", "_seed", "_save", "_load", "_render", "_close"]}
# Python's protocols count, but not the special methods that one version or another gives each dataclass.
OPERATORS = "__(add|call|contains|delitem|enter|exit|getitem|iter|len|next|or|setitem)__"
BASES = ("KeyboardInterrupt", "Mapping", "Module", "RuntimeError", "Sequence", "ValueError")
HEADER = """# What is public. `python tests/public_surface.py` writes this file; see docs/architecture.md.
# `--flag!` is required, `--flag=word` is a word that it takes, and `.name=` can be assigned.
"""

Surface = dict[str, dict[str, str]]


def of_module(module: ModuleType) -> Surface:
    members: dict[str, str] = {}
    surface = {module.__name__: members}
    for name in module.__all__:
        value = getattr(module, name)
        members[name] = _parameters(value) if inspect.isfunction(value) or inspect.isclass(value) else ""
        inner = of_module(value) if inspect.ismodule(value) else {}
        inner |= {name: _members(value)} if inspect.isclass(value) else {}
        if twice := surface.keys() & inner.keys():
            raise ValueError(f"{module.__name__} has two public classes called {twice.pop()}.")
        surface |= {owner: found for owner, found in inner.items() if found}
    return surface


def _own_bases(cls: type) -> list[type]:
    """What a class inherits from torch or Python is theirs to promise."""
    return [base for base in cls.__mro__ if base.__module__.startswith(("rl_", cls.__module__))]


def _members(cls: type) -> dict[str, str]:
    members = {}
    for base in reversed(_own_bases(cls)):
        members |= dict.fromkeys(_attributes(base), "")
        for name, value in vars(base).items():
            function = getattr(value, "__func__", value)
            members[name] = ""
            if inspect.isfunction(function):
                members[name] = _parameters(function, skip=not isinstance(value, staticmethod))
            elif isinstance(value, property) and value.fset:
                members[f"{name}="] = ""
    public = "|".join(["[^_].*", OPERATORS, *HOOKS.get(cls.__name__, ())])
    found = {f".{name}": text for name, text in members.items() if re.fullmatch(public, name)}
    return found | {f"is:{base.__name__}": "" for base in cls.__mro__ if base.__name__ in BASES}


@functools.cache
def _attributes(cls: type) -> list[str]:
    """Those that a class declares, or that its methods assign."""
    nodes = list(ast.walk(tree := ast.parse(textwrap.dedent(inspect.getsource(cls)))))
    declared = [node.target.id for node in tree.body[0].body if isinstance(node, ast.AnnAssign)]
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return declared + [node.attr for node in stored if ast.unparse(node.value) == "self"]


def _parameters(value, skip: bool = False) -> str:
    """Without annotations. A constructor's `**options` bring in the keywords of its bases."""
    if not inspect.isclass(value):
        found = list(inspect.signature(value).parameters.values())[skip:]
    elif getattr(value, "_is_protocol", False):
        return ""
    elif dataclasses.is_dataclass(value) or issubclass(value, tuple):
        found = list(inspect.signature(value).parameters.values())
    else:
        own = [vars(base).get(name) for base in _own_bases(value) for name in ("__init__", "__new__")]
        constructors = list(filter(None, own))
        if not constructors:
            return "" if issubclass(value, BaseException) else "()"
        found, *inherited = (list(inspect.signature(each).parameters.values())[1:] for each in constructors)
        taken = found
        for parameters in inherited:
            if not taken or taken[-1].kind != taken[-1].VAR_KEYWORD:
                break
            names, taken = [each.name for each in found], parameters
            found[-1:-1] = [
                each for each in taken if each.kind == each.KEYWORD_ONLY and each.name not in names
            ]
    bare = [each.replace(annotation=each.empty, default=_default(each.default)) for each in found]
    return str(inspect.Signature(bare))


class _Source(str):
    __repr__ = str.__str__


def _default(value):
    """As an expression, or `...` where it has none that is the same in every run."""
    if value is inspect.Parameter.empty:
        return value
    return _Source("..." if repr(value).startswith("<") else repr(value))


def of_commands() -> Surface:
    surface: Surface = {"rl": dict.fromkeys(COMMANDS, "")}
    for name, (module, function, _) in COMMANDS.items():
        command = getattr(importlib.import_module(f"rl_trainers.cli.{module}"), function)
        for mode in [[], ["--resume"], ["--plot"]] if name == "evolve" else [[]]:
            parser = _Silent(add_help=False)
            with contextlib.suppress(SystemExit):
                command(parser, mode)
            surface[" ".join(["rl", name, *mode])] = _arguments(parser)
    config = find("ppo").Config
    evolving = _settings(with_evolution(config)).keys() - _settings(config).keys()
    surface["rl evolve"] |= dict.fromkeys(evolving, "")
    return surface


class _Silent(argparse.ArgumentParser):
    """Ends a command once it has declared its arguments."""

    def parse_known_args(self, *arguments, **options):
        raise SystemExit


def _arguments(parser: argparse.ArgumentParser) -> dict[str, str]:
    members, positional = {}, []
    for action in parser._actions:
        if not action.option_strings:
            positional.append(action.dest + ("=None" if action.nargs in ("?", "*") else ""))
        for flag in action.option_strings:
            members |= _flag(flag, action.required, action.choices or ())
    return members | {"arguments": f"({', '.join(positional)}, /)" if positional else "()"}


def _settings(config: type) -> dict[str, str]:
    """Flags of `rl train` and `rl evolve`, and with underscores the keys of a YAML file."""
    members = {}
    for name, (field, _) in describe(config).items():
        members |= _flag(f"--{name.replace('_', '-')}", field.is_required(), _choices(field.annotation))
    return members


def _choices(annotation) -> list:
    parts = get_args(annotation)
    return list(parts) if get_origin(annotation) is Literal else [x for part in parts for x in _choices(part)]


def _flag(flag: str, required: bool, choices) -> dict[str, str]:
    return dict.fromkeys([flag + "!" * required, *(f"{flag}={each}" for each in choices)], "")


def present() -> dict[str, Surface]:
    surfaces = {name: of_module(importlib.import_module(name)) for name in PACKAGES}
    algorithms = {name: _settings(find(name).Config) for name in ALGORITHMS}
    return surfaces | {"commands": of_commands(), "algorithms": algorithms}


def written(surface: Surface) -> str:
    owners = defaultdict(list)
    for owner, members in sorted(surface.items()):
        for member in members.items():
            owners[member].append(owner)
    blocks = defaultdict(list)
    for member, sharing in sorted(owners.items()):
        blocks[tuple(sharing)].append(member)
    lines = [HEADER]
    # Modules first, and what many share before what few do.
    for sharing in sorted(blocks, key=lambda names: (names[0][:2] != "rl", names[0], -len(names), names)):
        plain = " ".join(name for name, parameters in blocks[sharing] if not parameters)
        lines += _wrapped(", ".join(sharing) + ":", "") + _wrapped(plain, "    ")
        lines += [f"    {name}{parameters}" for name, parameters in blocks[sharing] if parameters] + [""]
    return "\n".join(lines)


def _wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, 110, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def parsed(record: str) -> Surface:
    surface: Surface = defaultdict(dict)
    for block in record.split("\n\n")[1:]:
        owners, _, lines = block.partition(":\n")
        for line in lines.splitlines():
            name, bracket, rest = line.strip().partition("(")
            for owner in " ".join(owners.split()).split(", "):
                surface[owner] |= dict.fromkeys(name.split(), bracket + rest)
    return dict(surface)


def breaks(old: Surface, new: Surface) -> Iterator[str]:
    """What worked with `old` and fails, or means something else, with `new`."""
    for owner, members in old.items():
        if owner not in new:
            yield f"{owner} is gone"
            continue
        now = new[owner]
        yield from (
            f"{owner} {name[:-1]} is now required" for name in now.keys() - members if name[-1] == "!"
        )
        now = {name.removesuffix("!"): parameters for name, parameters in now.items()}
        for name, parameters in ((name.removesuffix("!"), each) for name, each in members.items()):
            if name not in now:
                yield f"{owner} {name} is gone"
            elif bool(parameters) != bool(now[name]):
                yield f"{owner} {name} {'is no longer' if parameters else 'now has to be'} called"
            elif parameters != now[name]:
                yield from (f"{owner} {name}: {reason}" for reason in _changes(parameters, now[name]))


def _changes(old: str, new: str) -> Iterator[str]:
    (old_order, old_names, old_defaults), (order, names, defaults) = _calls(old), _calls(new)
    for place, name in enumerate(old_order):
        # Only a name that callers can give has to stay.
        if place >= len(order) or (name in old_names and order[place] != name):
            yield f"{name} is no longer positional argument {place + 1}"
    yield from (f"{name} is gone" for name in old_names if name not in names)
    renamed = {now: name for now, name in zip(order, old_order, strict=False) if name not in old_names}
    for name, default in defaults.items():
        was = old_defaults.get(renamed.get(name, name), "absent")
        if default is None and was is not None:
            yield f"{name} is new and required" if was == "absent" else f"{name} has lost its default"
        elif was not in (None, "absent", default):
            yield f"the default of {name} was {was}, and is {default}"


def _calls(parameters: str) -> tuple[list[str], list[str], dict[str, str | None]]:
    """The positional parameters, those that can be named, and each one's default or None."""
    found = ast.parse(f"def f{parameters}: ...").body[0].args
    order = [each.arg for each in found.posonlyargs + found.args]
    names = [each.arg for each in found.args + found.kwonlyargs]
    names += ["*args"] * bool(found.vararg) + ["**options"] * bool(found.kwarg)
    values = [None] * (len(order) - len(found.defaults)) + found.defaults + found.kw_defaults
    pairs = zip(order + [each.arg for each in found.kwonlyargs], values, strict=True)
    return order, names, {name: value and ast.unparse(value) for name, value in pairs}


def recorded(name: str, folder: Path = RECORDS) -> str:
    file = folder / f"{name}.txt"
    return file.read_text("utf-8") if file.exists() else ""


def record(surfaces: dict[str, Surface], folder: Path = RECORDS, *, allow_breaks: bool = False) -> None:
    found = [each for name, new in surfaces.items() for each in breaks(parsed(recorded(name, folder)), new)]
    if found and not allow_breaks:
        sys.exit("\n".join([*found, "These break users' code, so nothing was recorded. Undo them."]))
    print(*(f"Recorded a break: {each}" for each in found), f"Wrote {folder}", sep="\n")
    for name, surface in surfaces.items():
        (folder / f"{name}.txt").write_text(written(surface), "utf-8", newline="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Records what is public in tests/public/.")
    parser.add_argument("--allow-breaks", action="store_true", help="Record them too, and list them.")
    record(present(), allow_breaks=parser.parse_args().allow_breaks)
