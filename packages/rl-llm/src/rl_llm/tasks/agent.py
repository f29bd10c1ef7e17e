"""One episode in progress, with its own env and tools. Whatever goes wrong in those costs only itself."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from ..awaiting import settled
from ..conversations import Chat, Message, ToolCall
from ..conversations.messages import as_messages, media_of, require_text, text_of
from ..conversations.rows import is_empty
from ..tools import Session
from .episode import Episode, Prompt
from .rewards import Attempt, checked_score
from .task import Task
from .user_code import keywords


class Sample(Protocol):
    """What an engine gives for one prompt: ids, with the terminator if it stopped, and log-probabilities."""

    @property
    def tokens(self) -> Sequence[int]: ...
    @property
    def log_probs(self) -> Sequence[float]: ...


class Agent:
    """`reset`, `act` and `close` run the user's code, and may run on a thread of their own.

    The other methods use the tokenizer, which stays on the caller's thread.
    """

    def __init__(self, task: Task, prompt: Prompt, chat: Chat) -> None:
        self.task, self.chat, self.rethinks = task, prompt._chat(chat), task.rethink
        self.episode = Episode([], [], prompt=prompt, messages=[dict(each) for each in prompt.messages])
        self.attempt = Attempt(self.episode, bare=self.chat._without_special, has_tools=bool(task.tools))
        self.schemas = task._schemas(prompt)
        self.env_return = 0.0
        self._env: Any = None
        self._tools: Session | None = None
        self._stack = ExitStack()
        self._reply: list[int] = []
        self._text = ""
        self._calls: str | list[ToolCall] = []

    def reset(self) -> list[Message]:
        """Starts the env and the tools, which add to the opening messages."""
        episode, task = self.episode, self.task
        if task.tools is not None:
            with self.guarded("A tool"):
                self._tools = self._stack.enter_context(task.tools.session())
                for instance in self._tools._instances:
                    self.attempt.extras.setdefault("environment", instance)
                    if hasattr(instance, "reset") and (text := _reset(instance, episode.prompt)) is not None:
                        episode.messages = _appended(episode.messages, str(text))
        if task.env is not None and episode.error is None:
            with self.guarded("The env"):
                env = self._env = settled(task.env())
                self._stack.callback(lambda: settled(getattr(env, "close", lambda: None)()))
                self.attempt.extras |= {"environment": env, "info": {}}
                result = _reset(env, episode.prompt)
                observation = result[0] if isinstance(result, tuple) else result
                if not (episode.messages and is_empty(observation)):
                    episode.messages += _observed(observation)
        episode.messages = task._opening(episode.messages)
        episode.opening = len(episode.messages)
        return []

    def record(self, sample: Sample) -> None:
        episode, chat = self.episode, self.chat
        self._reply = [int(token) for token in sample.tokens]
        if len(self._reply) != len(sample.log_probs):
            raise ValueError(f"The engine gave {len(self._reply)} ids and {len(sample.log_probs)} log_probs.")
        self.append(self._reply, sample.log_probs)
        message = chat.reply(self._reply)
        self._text = self._calls = message["content"]
        if self.schemas and (self.task.tools is None or self.task.tools.format == "auto"):
            words, self._calls = chat.calls(self._text)
            # Calls that nothing runs stay in the text too, for the reward to read.
            if self._calls and not any(call.error for call in self._calls):
                calls = [{"name": call.name, "arguments": call.arguments} for call in self._calls]
                content = self._text if self._tools is None else words
                [message] = as_messages(message | {"content": content, "tool_calls": calls})
            if self._tools is not None:
                self._tools._example = chat._call_example
        episode.messages.append(message)
        episode.turns += 1
        episode.truncated = getattr(sample, "truncated", True) and not chat.stopped(self._reply)

    def act(self) -> list[Message]:
        """What the tools, or else the env, answer to the last reply. Nothing, if the episode is over."""
        if self._tools is not None and (results := self._tools.respond(self._calls)):
            return results
        if self._env is not None:
            with self.guarded("The env"):
                observation, reward, *flags, self.attempt.extras["info"] = settled(self._env.step(self._text))
                terminated, truncated = flags if len(flags) == 2 else (*flags, False)  # MLGym has one flag
                value, self.episode.error = checked_score(reward)
                self.env_return += value or 0.0
                self.episode.truncated |= bool(truncated and not terminated)
                return [] if terminated or truncated or value is None else _observed(observation)
        return []

    def go_on(self, messages: list[Message], room: float) -> bool:
        """Appends `messages` if there are any and another turn is allowed after them."""
        episode = self.episode
        if messages:
            with self.guarded("The chat template"):
                bridge = self.chat.bridge(episode.messages[:-1], self._reply, messages, self.schemas)
                if episode.turns < self.task.max_turns and len(episode.tokens) + len(bridge) <= room:
                    self.append(bridge)
                    episode.messages += messages
                    return True
                episode.truncated = True
        return False

    def rethink(self, room: float) -> bool:
        reward = self.episode.reward
        if reward is None or reward >= self.task.rethink_below or not self.rethinks:
            return False
        self.rethinks -= 1
        return self.go_on(as_messages(self.task.rethink_prompt), room)

    def append(self, tokens: Sequence[int], log_probs: Sequence[float] | None = None) -> None:
        self.episode.tokens += tokens
        self.episode.mask += [log_probs is not None] * len(tokens)
        self.episode.log_probs += [0.0] * len(tokens) if log_probs is None else map(float, log_probs)

    def close(self) -> None:
        """A failure here is shown, and leaves the reward as it is."""
        try:
            self._stack.close()
        except Exception as error:
            self.task._failures("Closing an env or a tool", error)

    @contextmanager
    def guarded(self, who: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.episode.reward, self.episode.error = None, self.task._failures(who, error)


def _reset(env: Any, prompt: Prompt) -> Any:
    """It gets `seed`, the row as `options` or `row`, and columns, each if it names that.

    `**kwargs` means Gymnasium's two arguments if the env has a `step`, and else all columns, as in TRL.
    """
    named, takes_all = keywords(env.reset)
    row = {} if prompt.data.keys() <= {"seed", "group"} else dict(prompt.data)
    standard = {"seed": prompt.data.get("seed")} | ({"options": row} if row else {})
    offered = {name: value for name, value in ({"row": row} | row | standard).items() if name in named}
    others = (standard if hasattr(env, "step") else row) if takes_all else {}
    return settled(env.reset(**others | offered))


def _appended(messages: list[Message], text: str) -> list[Message]:
    if messages and messages[-1]["role"] == "user":
        last = messages[-1]
        content = (
            [*last["content"], {"type": "text", "text": text}] if media_of(last) else text_of(last) + text
        )
        return [*messages[:-1], last | {"content": content}]
    return messages + as_messages(text)


def _observed(observation: Any) -> list[Message]:
    first = observation[0] if isinstance(observation, list) and observation else observation
    messages = as_messages(observation if isinstance(first, dict) and "role" in first else str(observation))
    require_text(messages)
    return messages
