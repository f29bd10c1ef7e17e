"""Monte Carlo tree search, and the scores that steer it."""

from .mcts import MCTS
from .scores import EXP3, PUCT, UCB1, Edges, Score, UCB1Tuned

__all__ = ["EXP3", "MCTS", "PUCT", "UCB1", "Edges", "Score", "UCB1Tuned"]
