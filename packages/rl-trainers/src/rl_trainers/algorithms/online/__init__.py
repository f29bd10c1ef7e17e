"""Algorithms of one agent that learn from their own steps in an env."""
