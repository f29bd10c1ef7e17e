"""What an algorithm of one's own starts from: one of ours, by `find("ppo")`, or an `Agent` on `Rollouts`."""

from .agent import Agent, AgentConfig
from .registry import find
from .sources.rollouts import Rollouts

__all__ = ["Agent", "AgentConfig", "Rollouts", "find"]
