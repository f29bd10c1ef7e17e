"""Reinforcement-learning losses, networks and distributions for PyTorch."""

from . import functional, losses, nn

__all__ = ["functional", "losses", "nn"]
