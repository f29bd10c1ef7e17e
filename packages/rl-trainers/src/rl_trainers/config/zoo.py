"""RL Zoo's hyperparameter files: a block of Stable-Baselines3's settings for each env."""

import ast
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import RunError, unknown
from . import registry
from .base import describe
from .sb3_settings import translate
from .yaml_text import read_yaml

_AS_PYTHON = ("policy_kwargs", "replay_buffer_kwargs", "normalize", "env_kwargs")
"""The Zoo evaluates these as Python. Here they are only parsed."""


def is_zoo_file(file: Path) -> bool:
    blocks = read_yaml(file)
    found = blocks.values() if isinstance(blocks, dict) else ()
    return any(isinstance(block, dict) and not {"n_timesteps", "policy"}.isdisjoint(block) for block in found)


def read(file: Path, algorithm: str, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the block for the env in `flags`. What has no counterpart is named on the log."""
    blocks = {str(name): block for name, block in read_yaml(file).items()}
    env = flags.get("env", next(iter(blocks)) if len(blocks) == 1 else None)
    if env is None:
        raise RunError(f"{file} has settings for {len(blocks)} envs. Choose one with --env.")
    name = _block_for(str(env), blocks, file)
    if not isinstance(blocks[name], dict):
        raise RunError(f"{name} in {file} should hold lines of `key: value`.")
    theirs = dict(blocks[name])
    for key in _AS_PYTHON:
        if isinstance(theirs.get(key), str):
            theirs[key] = _parsed(theirs[key], f"{key} of {name} in {file}")
    total = theirs.pop("n_timesteps", 100_000)
    try:
        steps = int(float(flags.get("steps", total)))
    except (TypeError, ValueError, OverflowError):
        raise RunError(f"The total of steps for {name} in {file} is no number.") from None
    settings, lost = translate(algorithm, theirs, steps, describe(registry.find(algorithm).Config))
    if lost:
        lines = "".join(f"\n  {line}" for line in lost)
        logging.getLogger(__name__).warning("Of %s in %s, these are not translated:%s", name, file, lines)
    return settings | {"env": env}


def _block_for(env: str, blocks: Mapping[str, Any], file: Path) -> str:
    atari = env.startswith("ALE/") or "NoFrameskip" in env
    for name in (env, env.removeprefix("native/"), *["atari"] * atari):
        if name in blocks:
            return name
    versions = [name for name in blocks if name.rpartition("-v")[0] == env.rpartition("-v")[0] != ""]
    if name := next(iter(versions[::-1] + ["default"] * ("default" in blocks)), ""):
        logging.getLogger(__name__).warning("%s has no %s, so its settings for %s are used.", file, env, name)
        return name
    raise unknown(f"env in {file}:", env, blocks, "The file has no default either.")


def _parsed(text: str, origin: str) -> Any:
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise RunError(f"{origin} should be a dict of plain values and names, but is {text!r:.80}.") from None


def _value(node: Any) -> Any:
    """A name such as `nn.ReLU` stays text."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[]):
            return {keyword.arg: _value(keyword.value) for keyword in node.keywords}
        case ast.Dict():
            return {_value(key): _value(each) for key, each in zip(node.keys, node.values, strict=True)}
        case ast.List() | ast.Tuple():
            return [_value(each) for each in node.elts]
        case ast.Name() | ast.Attribute():
            return ast.unparse(node)
    return ast.literal_eval(node)
