"""Reinforcement-learning losses, networks and distributions for PyTorch."""
