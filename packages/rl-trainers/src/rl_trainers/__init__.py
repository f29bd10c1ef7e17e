"""Reinforcement-learning algorithms, one training loop and the rl command."""
