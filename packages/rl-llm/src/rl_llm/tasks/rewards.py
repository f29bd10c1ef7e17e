"""Calls reward functions with the arguments they name, and turns their failures into missing rewards."""

import copy
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ..awaiting import started
from ..conversations.messages import text_of
from ..conversations.rows import is_empty
from ..errors import located
from . import trl_style
from .episode import Episode, Prompt
from .reward_model import RewardModel
from .user_code import Failures, keywords, name_of, unwrapped

Score = tuple[float | None, str | None]
"""A reward; or None and why there is none; or None twice, for a row that is not this function's."""

_SUPPLIED = ("completion", "prompt", "messages")
_PLURALS = {"completions": "completion", "prompts": "prompt"}
logger = logging.getLogger(__name__)


@dataclass
class Attempt:
    """An episode that waits for its reward."""

    episode: Episode
    extras: dict[str, Any] = field(default_factory=dict)
    """Arguments beside the row's columns: an env's `info`, and the `environment` itself."""
    bare: Callable[[str], str] = str
    """Removes special tokens from a text."""
    has_tools: bool = False


class Rewards:
    """The weighted sum of several functions. One that gives None is left out, and one that fails voids it."""

    def __init__(
        self, functions: Sequence[Callable[..., Any]], weights: Sequence[float] | None, style: str
    ) -> None:
        if style not in ("native", "trl"):
            raise ValueError(f"Found the reward_style {style!r}, but need native or trl.")
        self._weights = [1.0] * len(functions) if weights is None else list(weights)
        if len(self._weights) != len(functions) or not all(map(math.isfinite, self._weights)):
            raise ValueError(
                f"Found the reward_weights {self._weights}, but need {len(functions)} finite numbers."
            )
        self._rewards = [_Reward(*named, style) for named in zip(names_of(functions), functions, strict=True)]

    def check(self, prompts: Sequence[Prompt], extras: Sequence[str]) -> None:
        """Raises if a function needs a column that it cannot be given."""
        columns = list(dict.fromkeys(name for prompt in prompts for name in prompt.data))
        for reward in self._rewards:
            reward.columns = columns
            # A function that stands alone and sees one row at a time has no other way to get its column.
            every_row = len(self._rewards) == 1 and not reward.batched
            for prompt in prompts if every_row else prompts[:1]:
                with located(prompt.origin):
                    reward.check(prompt.data if every_row else dict.fromkeys(columns, True), extras)

    def __call__(self, attempts: Sequence[Attempt], state: Any = None) -> None:
        """Sets each episode's `rewards`, and `reward` or `error`. `state` is TRL's `trainer_state`."""
        if not attempts:
            return
        # All are started before any is waited for, so that the async ones overlap.
        waiting = [reward.start(attempts, state) for reward in self._rewards]
        for attempt, *scores in zip(attempts, *(finish() for finish in waiting), strict=True):
            episode, values = attempt.episode, [value for value, _ in scores]
            episode.rewards = {each.name: value for each, value in zip(self._rewards, values, strict=True)}
            terms = [w * value for w, value in zip(self._weights, values, strict=True) if value is not None]
            episode.error = next((error for _, error in scores if error), None)
            episode.reward = sum(terms) if terms and episode.error is None else None


def names_of(functions: Sequence[Callable[..., Any]]) -> list[str]:
    """Each function's name. A second `score` is `score_2`."""
    names = [name_of(function) for function in functions]
    counts = [names[: place + 1].count(name) for place, name in enumerate(names)]
    return [name if count == 1 else f"{name}_{count}" for name, count in zip(names, counts, strict=True)]


class _Reward:
    """A function of `completion`, `prompt`, `messages` and any of the row's columns, passed by name.

    One that takes `completions` is called once per batch, with a list for every argument.
    """

    def __init__(self, name: str, function: Callable[..., Any], style: str) -> None:
        self.name, self._function, self._failures = name, function, Failures()
        self.columns: list[str] = []
        self._named, self._takes_all = keywords(function)
        self._is_model = is_ours = isinstance(unwrapped(function), RewardModel)
        self._trl = style == "trl" and "completion" not in self._named and not is_ours
        self.batched = self._trl or "completions" in self._named
        like_trl = trl_style.seems_like(self._named, self._takes_all)
        self._hint = trl_style.HINT if not (self._trl or is_ours) and (self.batched or like_trl) else ""
        if like_trl and self._hint:
            logger.warning("The reward function %s is given plain texts.%s", name, self._hint)

    def check(self, data: Mapping[str, Any], extras: Sequence[str]) -> None:
        supplied = [*_SUPPLIED, *extras, *(_PLURALS if self.batched else ())]
        supplied = [*trl_style.SUPPLIED, *extras] if self._trl else supplied
        for name, parameter in self._named.items():
            if parameter.default is not parameter.empty or name in supplied:
                continue
            if name not in data:
                known = list(dict.fromkeys([*supplied, *data]))
                raise ValueError(
                    f"The reward function takes {name!r}, but can be given {known}. "
                    f'If that column has another name, set columns to {{"{name}": "NAME"}}.{self._hint}'
                )
            if is_empty(data[name]):
                raise ValueError(f"The column {name!r}, which the reward function takes, is empty.")

    def start(self, attempts: Sequence[Attempt], state: Any) -> Callable[[], list[Score]]:
        """Calls the function. The result waits for its scores."""
        if self.batched:
            whole = self._call(self._lists(attempts, state))
            return lambda: self._batch_scores(whole, attempts, state)
        calls = [self._call(self._arguments(each)) for each in attempts]
        return lambda: [self._scores(call, None)[0] for call in calls]

    def _batch_scores(self, whole: Future[Any], attempts: Sequence[Attempt], state: Any) -> list[Score]:
        scores = self._scores(whole, len(attempts))
        if whole.exception() is None or len(attempts) == 1:
            return scores
        # Single calls only find the episodes at fault. The others are scored together, as they may be ranked.
        singles = [self._call(self._lists([each], state)) for each in attempts]
        sound = [place for place, call in enumerate(singles) if call.exception() is None]
        scores = [self._scores(call, 1)[0] for call in singles]
        if sound:
            again = self._call(self._lists([attempts[place] for place in sound], state))
            for place, score in zip(sound, self._scores(again, len(sound)), strict=True):
                scores[place] = score
        return scores

    def _call(self, arguments: dict[str, Any]) -> Future[Any]:
        wanted = {name: value for name, value in arguments.items() if self._takes_all or name in self._named}
        try:
            return started(self._function(**wanted))
        except Exception as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed

    def _scores(self, call: Future[Any], count: int | None) -> list[Score]:
        try:
            values = [call.result()] if count is None else list(call.result())
            if len(values) != (count or 1):
                raise ValueError(f"it returned {len(values)} rewards for {count} completions")
            # In TRL, NaN means what None does.
            skipped = [value is None or (self._trl and bool(value != value)) for value in values]
            return [
                (None, None) if skip else checked_score(v) for skip, v in zip(skipped, values, strict=True)
            ]
        except Exception as error:
            hint = self._hint if isinstance(error, TypeError | AttributeError) else ""
            return [(None, self._failures("The reward function", error, hint))] * (count or 1)

    def _arguments(self, attempt: Attempt) -> dict[str, Any]:
        episode = attempt.episode
        required = (name for name, each in self._named.items() if each.default is each.empty)
        lacking = dict.fromkeys(name for name in required if name in self.columns)
        own = {"prompt": episode.prompt.text, "completion": text_of(episode.messages[-1])}
        return (
            lacking
            | episode.prompt.data
            | attempt.extras
            | own
            | {"messages": copy.deepcopy(episode.messages)}
        )

    def _lists(self, attempts: Sequence[Attempt], state: Any) -> dict[str, Any]:
        if self._trl:
            return trl_style.arguments(attempts, self.columns, state)
        rows = [self._arguments(each) for each in attempts]
        lists = {name: [row.get(name) for row in rows] for name in set(self.columns).union(*rows)}
        if self._is_model:
            lists["plain"] = [each.episode.prompt.plain for each in attempts]
        lists |= {plural: lists[name] for plural, name in _PLURALS.items()}
        return {
            name: each for name, each in lists.items() if name not in _PLURALS.values() or name in self._named
        }


def checked_score(value: Any) -> Score:
    """`value` as a reward if it is a finite number."""
    if hasattr(value, "__float__") and math.isfinite(value):
        return float(value), None
    return None, f"The reward was {value!r:.80}, not a finite number"
