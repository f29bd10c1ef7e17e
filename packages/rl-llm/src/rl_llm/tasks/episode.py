"""What an episode starts from, and what it leaves."""

from dataclasses import dataclass, field
from typing import Any

from ..conversations import Chat, Encoded, Message
from ..conversations.messages import as_messages, text_of


@dataclass(frozen=True)
class Prompt:
    """The opening `messages`, the row's columns (`data`), and where the row came from (`origin`)."""

    messages: list[Message]
    data: dict[str, Any] = field(default_factory=dict)
    origin: str = "prompt"
    plain: bool = field(default=False, kw_only=True)
    """Whether it was given as text, and not as a conversation."""
    tools: list[dict[str, Any]] | None = field(default=None, kw_only=True)
    """JSON schemas of the row's own, which are listed for the model. Only a task's tools are ever run."""
    variables: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """The row's own variables for the chat template."""

    def __post_init__(self) -> None:
        if isinstance(self.messages, str):
            object.__setattr__(self, "plain", True)
        if self.messages != []:  # an env writes its own opening
            object.__setattr__(self, "messages", as_messages(self.messages))

    @property
    def text(self) -> str:
        """The last user message."""
        return next((text_of(each) for each in reversed(self.messages) if each["role"] == "user"), "")

    def _chat(self, chat: Chat) -> Chat:
        return chat._for_row(text=self.plain, variables=self.variables)


@dataclass(kw_only=True)
class Episode(Encoded):
    """A played conversation. `tokens` ends with the last sampled id; `messages` is a view of it as text."""

    prompt: Prompt
    """What it started from."""
    messages: list[Message]
    log_probs: list[float] = field(default_factory=list)
    """The engine's, one for each token; 0 where `mask` is false."""
    turns: int = 0
    """How many replies the model made."""
    truncated: bool = False
    """The last reply was cut off, or the episode ran out of turns or context."""
    error: str | None = None
    """Why `reward` is None."""
    opening: int = 0
    """How many of the messages came before the first reply."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    """What each reward function gave, by its name and before its weight."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What reward functions in TRL's style passed to `log_extra`."""
    metrics: dict[str, float] = field(default_factory=dict)
    """What they passed to `log_metric`."""
