"""Learning from recorded episodes, recording them, and judging a policy by them."""

from .estimation import estimate
from .recording import record

__all__ = ["estimate", "record"]
