"""What a batch of episodes reports: the mean of each reward, and rows for the table of completions."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from rl_llm.conversations import Message
from rl_llm.tasks import Episode

from .batches import totals


def mean_rewards(episodes: Sequence[Episode]) -> dict[str, float]:
    """Over all learners, and over the episodes that each function scored."""
    sums: dict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    for episode in episodes:
        for name, value in (episode.metrics | _named(episode)).items():
            if value is not None and math.isfinite(value):
                sums[name] += value
                counts[name] += 1
    everyone = totals(counts)
    return {name: value / everyone[name] for name, value in totals(sums).items()}


def as_row(episode: Episode) -> dict[str, Any]:
    """Its prompt and what followed as text, its rewards, and why it has none."""
    prompt, rest = episode.messages[: episode.opening], episode.messages[episode.opening :]
    row = {"prompt": _transcript(prompt), "completion": _transcript(rest), "reward": episode.reward}
    row |= _named(episode) | {"truncated": episode.truncated, "error": episode.error}
    return row | {f"extra/{name}": value for name, value in episode.notes.items()}


def with_images_named(message: Message) -> Message:
    """For people to read: an image stands as its file's name, or as its size."""
    if isinstance(parts := message["content"], str) or all(each["type"] == "text" for each in parts):
        return message
    return message | {"content": "".join(each.get("text") or f"[{each.get('image', '')}]" for each in parts)}


def _named(episode: Episode) -> dict[str, Any]:
    return {f"reward/{name}": value for name, value in episode.rewards.items()}


def _transcript(messages: Sequence[Message]) -> str:
    """A lone message is just its text."""
    texts = []
    for message in map(with_images_named, messages):
        thought = [f"(reasoning: {message['reasoning_content']})"] if "reasoning_content" in message else []
        calls = [
            json.dumps(c["function"], ensure_ascii=False, default=str) for c in message.get("tool_calls", ())
        ]
        text = "\n".join(filter(None, [*thought, str(message["content"]), *calls]))
        texts.append(f"{message['role']}: {text}" if len(messages) > 1 else text)
    return "\n".join(texts)
