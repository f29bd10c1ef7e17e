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
from .episode import Episode, Prompt
from .rewards import Attempt, Rewards
from .user_code import Failures

RETHINK_PROMPT = "That is not right. Think again, and give a new answer."


@dataclass(eq=False)
class Task:
    """Prompts to `train` on and others that are `held_out`, with rewards or an env, for `play`."""

    train: Sequence[Prompt] = field(repr=False)
    held_out: Sequence[Prompt] = field(default=(), repr=False)
    reward: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None
    """One function or several. Each takes `completion`, `prompt`, `messages` and columns by name."""
    env: Callable[[], Any] | None = None
    """Makes a Gymnasium-style env of text, which is reset with each prompt's `seed` and row."""
    tools: Toolbox | None = None
    """What answers the calls in a reply."""
    system_prompt: str | None = None
    """Put before every prompt."""
    rethink: int = 0
    """How many times a reply with a reward below `rethink_below` is answered with `rethink_prompt`."""
    rethink_below: float = 1.0
    """The reward of a reply that needs no other try."""
    rethink_prompt: str = RETHINK_PROMPT
    """What the model is told after a wrong reply."""
    max_turns: int = 8
    """The most replies in an episode."""
    reward_weights: Sequence[float] | None = field(default=None, kw_only=True)
    """One for each reward function; by default all are 1."""
    reward_style: str = field(default="native", kw_only=True)
    """With "trl", reward functions get the arguments that TRL gives them."""
    concurrency: int = field(default=64, kw_only=True)
    """The most episodes whose env or tools run at one time."""

    def __post_init__(self) -> None:
        if not self.train:
            raise ValueError("The task has no prompts to train on.")
        functions = [self.reward] if callable(self.reward) else list(self.reward or ())
        kinds = [] if self.tools is None else self.tools._kinds
        own = [_own_reward(kind) for kind in kinds[:1] if hasattr(kind, "get_reward")]
        if any(hasattr(kind, "get_reward") for kind in kinds[self.env is None :]):
            raise ValueError(
                "Only the first class among the tools can have get_reward, and only without an env."
            )
        if self.concurrency < 1:
            raise ValueError(f"Found concurrency={self.concurrency}, but need at least 1.")
        if not (functions or own or self.env):
            raise ValueError("The task needs a reward function or an env.")
        if not 0 <= self.rethink < self.max_turns:
            raise ValueError(
                f"Found rethink={self.rethink}, but need 0 <= rethink < max_turns ({self.max_turns})."
            )
        if self.rethink and self.env is not None:
            raise ValueError("An env answers every reply itself, so rethink must be 0.")
        weights = None if self.reward_weights is None else [*self.reward_weights, *[1.0] * len(own)]
        scorer = Rewards(functions + own, weights, self.reward_style)
        extras = ["info"] * bool(self.env) + ["environment"] * bool(self.env or kinds)
        scorer.check([*self.train, *self.held_out], extras)
        self._scorer, self._failures = scorer if functions or own else None, Failures()

    def batch(self, start: int, count: int, seed: int = 0) -> list[Prompt]:
        """Prompts `start` to `start + count` of an endless order, shuffled anew for each pass."""
        places = (divmod(index, len(self.train)) for index in range(start, start + count))
        return [self.train[_order(len(self.train), seed, epoch)[index]] for epoch, index in places]

    def _opening(self, messages: Sequence[Message]) -> list[Message]:
        """`messages` under one system message that holds the task's, their own and the list of tools."""
        own = [text_of(each) for each in messages[:1] if each["role"] == "system"]
        listed = self.tools.instructions() if self.tools and self.tools.format != "auto" else None
        texts = [self.system_prompt, *own, listed]
        system = "\n\n".join(filter(None, texts))
        return [{"role": "system", "content": system}, *messages[len(own) :]] if system else list(messages)

    def _schemas(self, prompt: Prompt) -> list[dict[str, Any]] | None:
        """The tools for the chat template to list."""
        own = {} if self.tools is None else {each["name"]: each for each in self.tools.schemas}
        shared = list(own.values()) if self.tools and self.tools.format == "auto" else []
        extra = [each for each in prompt.tools or () if each["function"]["name"] not in own]
        return [{"type": "function", "function": each} for each in shared] + extra or None

    def check(self, chat: Chat, max_length: int, max_new_tokens: int) -> int:
        """Raises, naming the row, if a prompt leaves no room for a reply. Returns the longest's length."""
        longest = 0
        for prompt in (*self.train, *self.held_out):
            if prompt.messages:
                with located(prompt.origin):
                    tokens = prompt._chat(chat).prompt(self._opening(prompt.messages), self._schemas(prompt))
                    require_room(tokens, max_length, max_new_tokens)
                    longest = max(longest, len(tokens))
        return longest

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
            played = [self._played(chat, prompt, each) for each in (right, *others)]
            self._scorer([Attempt(each) for each in played])
            best, *rewards = (each.reward for each in played)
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
            messages = opening + as_messages(reply, "assistant")
            return prompt._chat(chat).encode(messages, self._schemas(prompt), start=len(opening))

    def _played(self, chat: Chat, prompt: Prompt, reply: str) -> Episode:
        tokens = chat._ids(reply)
        messages = prompt.messages + as_messages(reply, "assistant")
        return Episode(
            tokens,
            [True] * len(tokens),
            prompt=prompt,
            messages=messages,
            turns=1,
            opening=len(prompt.messages),
        )


def _own_reward(kind: type) -> Callable[..., Any]:
    def reward(completion: str, environment: Any) -> Any:
        return environment.get_reward()

    reward.__name__ = kind.__name__
    return reward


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
