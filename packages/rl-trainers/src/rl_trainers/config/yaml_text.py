"""Reads YAML within limits, since a few lines of aliases can stand for gigabytes."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from ..errors import RunError

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 32
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, the limit for settings. Does an alias hold itself?"


def read_yaml(path: Path) -> Any:
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise RunError(f"{path} is larger than 1 MiB, the limit for a config file.")
    return parse_yaml(text, str(path))


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """YAML 1.2, in which `3e-4` is a number, `no` is a word and a repeated key is an error."""
    yaml = YAML(typ="safe", pure=True)
    try:
        if (root := yaml.compose(text)) is None:
            return None
        _require_within_limits(root, origin)
        return yaml.constructor.construct_document(root)
    except RecursionError:
        raise RunError(f"{origin} {_TOO_DEEP}") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise RunError(f"{where}: not valid YAML: {problem:.200}") from None
    except (ValueError, TypeError, LookupError, OverflowError, AssertionError) as error:
        # Such as the date 2024-13-45, which ruamel hands to Python's own types.
        raise RunError(f"{origin} has a value that is not valid YAML: {error!s:.200}") from None


def _require_within_limits(root: Node, origin: str) -> None:
    """An alias counts as what it stands for."""
    pending, values, characters = [(root, 1)], 1, 0
    while pending:
        node, depth = pending.pop()
        if isinstance(node, ScalarNode):
            characters += len(node.value)
        else:
            inside = (
                [each for pair in node.value for each in pair]
                if isinstance(node, MappingNode)
                else node.value
            )
            pending += ((each, depth + 1) for each in inside)
            values += len(inside)
        if depth > MAX_DEPTH:
            raise RunError(f"{origin} {_TOO_DEEP}")
        if values > MAX_VALUES or characters > MAX_BYTES:
            limit = f"{MAX_VALUES:,} values or 1 MiB of text"
            raise RunError(
                f"{origin} has more than {limit} with its aliases written out, the limit for settings."
            )
