"""What an algorithm of one's own starts from: one of ours, or an `Agent` on `Rollouts` or `Replay`."""

from .algorithms.agent import Agent, AgentConfig
from .algorithms.online.off_policy import OffPolicyConfig
from .config.registry import find
from .data.replay import Replay
from .data.rollouts import Rollouts

__all__ = ["Agent", "AgentConfig", "OffPolicyConfig", "Replay", "Rollouts", "find"]
