"""Builds reward functions from their names, and gives each its options."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

import torch

from ..conversations.rows import is_empty
from ..errors import located
from .answers import as_number, exact, number
from .episode import Prompt
from .ifeval import detectors, ifeval, instructions
from .judge import Judge
from .math_answers import math, verifier
from .reward_model import RewardModel
from .rewards import names_of
from .user_code import Loader, keywords, unwrapped, with_options

_BUILT_IN: dict[str, Callable[..., float]] = {
    "exact": exact,
    "number": number,
    "math": math,
    "ifeval": ifeval,
}
_CLASSES: dict[str, Any] = {"model": RewardModel, "judge": Judge}
CHOICES = f"file.py:function, model:FOLDER, judge:URL or one of {', '.join(_BUILT_IN)}"


def make_rewards(given: Any, options: Mapping[str, Any], load: Loader) -> list[Callable[..., Any]]:
    """The functions for one name or callable, for a list of them, or for None."""
    entries = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    found = [_found(entry, load) for entry in entries]
    functions = [function for function, _ in found]
    shares = _shares(functions, options)
    rewards = []
    for (function, builds), share in zip(found, shares, strict=True):
        if unwrapped(function) is Judge and "model" not in share:
            raise ValueError("A judge needs the name of its model: set reward_options to {model: NAME}.")
        bound = with_options(function, share, f"The reward {names_of([function])[0]}")
        rewards.append(bound() if builds else bound)
    return [_for_own_rows(each) for each in rewards] if len(rewards) > 1 else rewards


def check_built_in(rewards: Sequence[Any], prompts: Sequence[Prompt]) -> None:
    """Finds now what would otherwise leave episodes without a reward later: a bad row, a missing package."""
    for bound in rewards:
        reward = unwrapped(getattr(bound, "__wrapped__", bound))
        if reward is number:
            bound(completion="", answer=0)
        if reward is math:
            verifier()
        if reward is ifeval:
            detectors()
        for prompt in prompts:
            with located(prompt.origin):
                if reward is number and not is_empty(prompt.data.get("answer")):
                    as_number(prompt.data["answer"])
                if reward is ifeval and not is_empty(prompt.data.get("instruction_id_list")):
                    instructions(prompt.data["instruction_id_list"], prompt.data["kwargs"])


def _found(entry: Any, load: Loader) -> tuple[Callable[..., Any], bool]:
    """A reward function and False, or what builds one and True."""
    if isinstance(entry, torch.nn.Module) and hasattr(entry, "name_or_path"):
        return partial(RewardModel, entry), True
    if callable(entry):
        return entry, False
    kind, colon, rest = str(entry).partition(":")
    if colon and kind in _CLASSES:
        return partial(_CLASSES[kind], rest), True
    if not isinstance(entry, str) or not (colon or entry in _BUILT_IN):
        raise ValueError(f"Found the reward {entry!r}, but need {CHOICES}.")
    return _BUILT_IN.get(entry) or load(entry), False


def _shares(functions: list[Callable[..., Any]], options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """An option goes to the reward of its name, else to those that name it, else to those that take any."""
    names, known = names_of(functions), [keywords(function) for function in functions]
    shares: list[dict[str, Any]] = [{} for _ in functions]
    for option, value in options.items():
        if option in names and isinstance(value, Mapping):
            shares[names.index(option)].update(value)
            continue
        takers = [share for share, (named, _) in zip(shares, known, strict=True) if option in named]
        takers = takers or [share for share, (_, takes_all) in zip(shares, known, strict=True) if takes_all]
        if not shares:
            raise ValueError(f"Found the reward option {option!r}, but there is no reward function.")
        for share in takers or shares[:1]:  # which then refuses it
            share.setdefault(option, value)
    return shares


def _for_own_rows(reward: Any) -> Callable[..., Any]:
    """Among several rewards, a built-in one passes over the rows that lack its column."""
    if unwrapped(reward) not in _BUILT_IN.values():
        return reward

    @wraps(reward)
    def lenient(completion: str, **columns: Any) -> float | None:
        needed = [columns[name] for name in ("answer", "instruction_id_list") if name in columns]
        return None if any(map(is_empty, needed)) else reward(completion, **columns)

    lenient.__name__ = unwrapped(reward).__name__
    return lenient
