"""Conversations: messages, their token ids and assistant masks, and the files that hold them."""

from .calls import ToolCall, parse_calls
from .chat import Chat, Encoded
from .examples import read_demonstrations, read_labelled, read_preferences
from .images import Images
from .messages import History, Message
from .splits import hold_out

__all__ = [
    "Chat",
    "Encoded",
    "History",
    "Images",
    "Message",
    "ToolCall",
    "hold_out",
    "parse_calls",
    "read_demonstrations",
    "read_labelled",
    "read_preferences",
]
