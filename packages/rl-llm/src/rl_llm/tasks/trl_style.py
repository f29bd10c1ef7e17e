"""The arguments that TRL's GRPOTrainer gives a reward function."""

import copy
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from ..conversations.messages import text_of
from ..errors import require

if TYPE_CHECKING:
    from .rewards import Attempt

_ITS_OWN = ("completion_ids", "trainer_state", "log_extra", "log_metric", "environments")
SUPPLIED = ("prompts", "completions", *_ITS_OWN)
HINT = " If it was written for TRL, set reward_style to trl."


def seems_like(named: Collection[str], takes_all: bool) -> bool:
    """Whether a function with these parameters was probably written for TRL."""
    return any(name in named for name in _ITS_OWN) or (
        takes_all and "completion" not in named and "completions" in named
    )


def arguments(attempts: Sequence["Attempt"], columns: Sequence[str], state: Any) -> dict[str, Any]:
    """Prompts and completions are texts where the row's prompt is a text, and else lists of messages."""
    episodes = [each.episode for each in attempts]

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for episode, value in zip(episodes, values, strict=True):
            episode.notes[column] = value

    def log_metric(name: str, value: float) -> None:
        for episode in episodes:
            episode.metrics[name] = float(value)

    rows = [each.episode.prompt.data | each.extras for each in attempts]
    names = {*columns, *(name for row in rows for name in row)} - {"prompt", "completion"}
    lists = {name: [row.get(name) for row in rows] for name in names}
    if "environment" in attempts[0].extras:
        lists["environments"] = lists.pop("environment")
    prompts, completions = zip(*map(_prompt_and_completion, attempts), strict=True)
    return lists | {
        "prompts": list(prompts),
        "completions": list(completions),
        "completion_ids": [each.tokens[each.prompt_length :] for each in episodes],
        "trainer_state": require("transformers").TrainerState() if state is None else state,
        "log_extra": log_extra,
        "log_metric": log_metric,
    }


def _prompt_and_completion(attempt: "Attempt") -> tuple[Any, Any]:
    episode = attempt.episode
    messages = copy.deepcopy(episode.messages)
    for message in messages[episode.opening :]:
        message["content"] = attempt.bare(text_of(message))
    if episode.prompt.plain and episode.turns == 1 and not attempt.has_tools:
        return episode.prompt.text, messages[-1]["content"]
    return messages[: episode.opening], messages[episode.opening :]
