"""Plays a batch of episodes against any engine, keeping the token ids that it sampled."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..conversations import Chat, Encoded, Message
from ..conversations.messages import as_messages
from ..errors import located
from .rewards import checked_score, describe
from .task import Prompt, Task, require_room

_TOOL_THREADS = 16
logger = logging.getLogger(__name__)


class Sample(Protocol):
    """What an engine gives for one prompt: ids, with the terminator if it stopped, and log-probabilities."""

    @property
    def tokens(self) -> Sequence[int]: ...
    @property
    def log_probs(self) -> Sequence[float]: ...


@dataclass(kw_only=True)
class Episode(Encoded):
    """A played conversation. `tokens` ends with the last sampled id; `messages` is a view of it as text."""

    prompt: Prompt
    messages: list[Message]
    log_probs: list[float] = field(default_factory=list)
    """The engine's, one for each token; 0 where `mask` is false."""
    turns: int = 0
    truncated: bool = False
    """The last reply was cut off, or the episode ran out of turns or context."""
    error: str | None = None
    """Why `reward` is None."""


def play(
    task: Task,
    prompts: Sequence[Prompt],
    chat: Chat,
    generate: Callable[[list[list[int]]], Sequence[Sample]],
    *,
    samples: int = 1,
    max_new_tokens: int = 0,
    max_length: int | None = None,
) -> list[list[Episode]]:
    """`samples` episodes of each prompt, as `[prompt][sample]`.

    `generate` is called once per turn with the ids of every unfinished episode, and is to sample at most
    `max_new_tokens` for each. An episode ends early when another turn may not fit in `max_length`.
    A failing reward function or env is logged, and leaves that episode's reward None.
    """
    if samples < 1:
        raise ValueError(f"Found {samples=}, but need at least 1.")
    with ExitStack() as stack:
        players = [_Player(task, prompt, chat, stack) for prompt in prompts for _ in range(samples)]
        _open(players, chat, max_length, max_new_tokens)
        room = math.inf if max_length is None else max_length - max_new_tokens
        live = players
        while live:
            for player, sample in zip(live, generate([[*p.episode.tokens] for p in live]), strict=True):
                player.record(sample)
            live = _respond(task, live, room)
    episodes = [player.episode for player in players]
    _report(episodes)
    return [episodes[start : start + samples] for start in range(0, len(episodes), samples)]


class _Player:
    """One episode in progress, with its own env and tool state."""

    def __init__(self, task: Task, prompt: Prompt, chat: Chat, stack: ExitStack) -> None:
        self.task, self.chat, self.rethinks = task, chat, task.rethink
        self.tools = None if task.tools is None else stack.enter_context(task.tools.session())
        self.env, self.env_return, messages = None, 0.0, prompt.messages
        self.reply: list[int] = []
        self.extras: dict[str, Any] = {"prompt": prompt.text}
        if task.env is not None:
            self.env = task.env()
            stack.callback(getattr(self.env, "close", lambda: None))
            observation, _ = self.env.reset(seed=prompt.data.get("seed"))
            messages = messages + _observed(observation)
            self.extras["info"] = {}
        self.episode = Episode([], [], prompt=prompt, messages=task._opening(messages))

    def append(self, tokens: Sequence[int], log_probs: Sequence[float] | None = None) -> None:
        self.episode.tokens += tokens
        self.episode.mask += [log_probs is not None] * len(tokens)
        self.episode.log_probs += [0.0] * len(tokens) if log_probs is None else map(float, log_probs)

    def record(self, sample: Sample) -> None:
        self.reply = [int(token) for token in sample.tokens]
        if len(self.reply) != len(sample.log_probs):
            raise ValueError(f"The engine gave {len(self.reply)} ids and {len(sample.log_probs)} log_probs.")
        self.append(self.reply, sample.log_probs)
        self.episode.messages.append({"role": "assistant", "content": self.chat.decode(self.reply)})
        self.episode.turns += 1
        self.episode.truncated = not self.chat.stopped(self.reply)

    def call_tools(self) -> list[Message]:
        return [] if self.tools is None else self.tools.respond(self.episode.messages[-1]["content"])

    def step_env(self) -> list[Message]:
        if self.env is None:
            return []
        try:
            observation, reward, *flags, self.extras["info"] = self.env.step(
                self.episode.messages[-1]["content"]
            )
            terminated, truncated = flags if len(flags) == 2 else (*flags, False)  # MLGym has one flag
            value, self.episode.error = checked_score(reward)
            self.env_return += value or 0.0
            self.episode.truncated |= bool(truncated and not terminated)
            return [] if terminated or truncated or value is None else _observed(observation)
        except Exception as error:
            self.episode.error = f"The env raised {describe(error)}"
            return []

    def go_on(self, messages: list[Message], room: float) -> bool:
        """Appends `messages` if there are any and another turn is allowed after them."""
        episode = self.episode
        if not messages:
            return False
        bridge = self.chat.bridge(episode.messages[:-1], self.reply, messages)
        if episode.turns >= self.task.max_turns or len(episode.tokens) + len(bridge) > room:
            episode.truncated = True
            return False
        self.append(bridge)
        episode.messages += messages
        return True

    def rethink(self, room: float) -> bool:
        reward = self.episode.reward
        if reward is None or reward >= self.task.rethink_below or not self.rethinks:
            return False
        self.rethinks -= 1
        return self.go_on(as_messages(self.task.rethink_prompt), room)


def _open(players: list[_Player], chat: Chat, max_length: int | None, max_new_tokens: int) -> None:
    messages, tokens = None, []
    for player in players:
        if player.episode.messages != messages:  # a group's prompt is tokenized once
            messages = player.episode.messages
            with located(player.episode.prompt.origin):
                tokens = chat.prompt(messages)
                if max_length is not None:
                    require_room(tokens, max_length, max_new_tokens)
        player.append(tokens)


def _respond(task: Task, players: list[_Player], room: float) -> list[_Player]:
    """Answers each reply from a tool, the env or the reward. Returns the players that go on."""
    results: list[list[Message]] = [[] for _ in players]
    if task.tools is not None:
        with ThreadPoolExecutor(_TOOL_THREADS) as pool:
            results = list(pool.map(_Player.call_tools, players))
    going = {p for p, result in zip(players, results, strict=True) if p.go_on(result or p.step_env(), room)}
    finished = [player for player in players if player not in going and player.episode.error is None]
    _score(task, finished)
    going.update(player for player in finished if player.rethink(room))
    return [player for player in players if player in going]


def _score(task: Task, players: list[_Player]) -> None:
    episodes = [player.episode for player in players]
    rows = [{**player.episode.prompt.data, **player.extras} for player in players]
    scores = task._scorer([e.messages for e in episodes], rows) if task._scorer else [(0.0, None)] * len(rows)
    for player, (reward, error) in zip(players, scores, strict=True):
        player.episode.reward = None if reward is None else reward + player.env_return
        player.episode.error = error


def _observed(observation: Any) -> list[Message]:
    first = observation[0] if isinstance(observation, list) and observation else observation
    return as_messages(observation if isinstance(first, dict) and "role" in first else str(observation))


def _report(episodes: list[Episode]) -> None:
    failed = [episode for episode in episodes if episode.error]
    for error, count in Counter(episode.error for episode in failed).most_common(3):
        origin = next(episode.prompt.origin for episode in failed if episode.error == error)
        logger.warning(
            "%s: %s. %d of %d episodes are left out for this.", origin, error, count, len(episodes)
        )
