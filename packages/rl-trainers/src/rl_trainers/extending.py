"""What an algorithm of one's own starts from: one of ours, by `find("ppo")`, or an `Agent` on `Rollouts`."""

from .algorithms.agent import Agent, AgentConfig
from .config.registry import find
from .data.rollouts import Rollouts

__all__ = ["Agent", "AgentConfig", "Rollouts", "find"]
