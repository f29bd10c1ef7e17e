"""A task: prompts to train on, others to measure on, and how a reply is answered and rewarded."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from ..conversations import Chat, Encoded, Message
from ..conversations.messages import as_messages, text_of
from ..conversations.rows import is_empty
from ..errors import located
from ..tools import Toolbox
from .rewards import Reward

RETHINK_PROMPT = "That is not right. Think again, and give a new answer."


@dataclass(frozen=True)
class Prompt:
    """The opening messages, the columns that the reward function may ask for, and where they came from."""

    messages: list[Message]
    data: dict[str, Any] = field(default_factory=dict)
    origin: str = "prompt"

    def __post_init__(self) -> None:
        if self.messages != []:  # an env writes its own opening
            object.__setattr__(self, "messages", as_messages(self.messages))

    @property
    def text(self) -> str:
        """The last user message."""
        return next((text_of(each) for each in reversed(self.messages) if each["role"] == "user"), "")


@dataclass(eq=False)
class Task:
    """Prompts and a reward function, or seeds and a text env. `play` runs its episodes."""

    train: Sequence[Prompt] = field(repr=False)
    held_out: Sequence[Prompt] = field(default=(), repr=False)
    reward: Callable[..., Any] | None = None
    """Takes `completion`, `prompt`, `messages`, columns and an env's last `info` by name."""
    env: Callable[[], Any] | None = None
    """Makes a Gymnasium-style env of text, which is reset with each prompt's `seed`."""
    tools: Toolbox | None = None
    system_prompt: str | None = None
    rethink: int = 0
    """How many times a reply with a reward below `rethink_below` is answered with `rethink_prompt`."""
    rethink_below: float = 1.0
    rethink_prompt: str = RETHINK_PROMPT
    max_turns: int = 8

    def __post_init__(self) -> None:
        if not self.train:
            raise ValueError("The task has no prompts to train on.")
        if self.reward is None and self.env is None:
            raise ValueError("The task needs a reward function or an env.")
        if not 0 <= self.rethink < self.max_turns:
            raise ValueError(
                f"Found rethink={self.rethink}, but need 0 <= rethink < max_turns ({self.max_turns})."
            )
        if self.rethink and self.env is not None:
            raise ValueError("An env answers every reply itself, so rethink must be 0.")
        self._scorer = None if self.reward is None else Reward(self.reward)
        if self._scorer is not None:
            for prompt in (*self.train, *self.held_out):
                with located(prompt.origin):
                    self._scorer.check(prompt.data if self.env is None else {**prompt.data, "info": {}})

    def batch(self, start: int, count: int, seed: int = 0) -> list[Prompt]:
        """Prompts `start` to `start + count` of an endless order, shuffled anew for each pass."""
        places = (divmod(index, len(self.train)) for index in range(start, start + count))
        return [self.train[_order(len(self.train), seed, epoch)[index]] for epoch, index in places]

    def _opening(self, messages: Sequence[Message]) -> list[Message]:
        """`messages` under one system message that holds the task's, their own and the list of tools."""
        own = [text_of(each) for each in messages[:1] if each["role"] == "system"]
        texts = [self.system_prompt, *own, self.tools.instructions() if self.tools else None]
        system = "\n\n".join(filter(None, texts))
        return [{"role": "system", "content": system}, *messages[len(own) :]] if system else list(messages)

    def check(self, chat: Chat, max_length: int, max_new_tokens: int) -> None:
        """Raises, naming the row, if a prompt leaves no room for a reply."""
        for prompt in (*self.train, *self.held_out):
            if prompt.messages:
                with located(prompt.origin):
                    require_room(chat.prompt(self._opening(prompt.messages)), max_length, max_new_tokens)

    def demonstrations(self, chat: Chat, prompts: Sequence[Prompt]) -> list[Encoded]:
        """Each prompt followed by its `solution`, or else its `answer`."""
        return [self._answered(chat, prompt, _solution(prompt)) for prompt in prompts]

    def preferences(self, chat: Chat, prompts: Sequence[Prompt]) -> list[tuple[Encoded, Encoded]]:
        """Each prompt with its own solution, and with another's that earns less. Some may have none."""
        if self._scorer is None:
            raise ValueError("Preferences need a task with a reward function.")
        solutions, generator, pairs = [_solution(prompt) for prompt in prompts], random.Random(0), []
        for prompt, right in zip(prompts, solutions, strict=True):
            others = generator.sample(solutions, min(8, len(solutions)))
            replies = [prompt.messages + as_messages(each, "assistant") for each in (right, *others)]
            scores = self._scorer(replies, [{**prompt.data, "prompt": prompt.text}] * len(replies))
            best, *rewards = (reward for reward, _ in scores)
            for wrong, reward in zip(others, rewards, strict=True):
                if best is not None and reward is not None and reward < best:
                    pairs.append((self._answered(chat, prompt, right), self._answered(chat, prompt, wrong)))
                    break
        return pairs

    def close(self) -> None:
        """Stops the tools' servers and browser."""
        if self.tools is not None:
            self.tools.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answered(self, chat: Chat, prompt: Prompt, reply: str) -> Encoded:
        opening = self._opening(prompt.messages)
        with located(prompt.origin):
            return chat.encode(opening + as_messages(reply, "assistant"), start=len(opening))


def require_room(tokens: Sequence[int], max_length: int, max_new_tokens: int) -> None:
    """Raises if a reply may not fit after `tokens`."""
    if len(tokens) + max_new_tokens > max_length:
        raise ValueError(
            f"The prompt has {len(tokens)} tokens and the reply up to {max_new_tokens}, but the context "
            f"holds {max_length}. Shorten or remove the prompt, lower max_new_tokens or raise max_length."
        )


def _solution(prompt: Prompt) -> str:
    for name in ("solution", "answer"):
        if not is_empty(prompt.data.get(name)):
            return str(prompt.data[name])
    raise ValueError(f"{prompt.origin}: Found the columns {list(prompt.data)}, but no solution or answer.")


@lru_cache(maxsize=4)
def _order(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(size), size)
