"""Algorithms that learn a model of the env, and their behaviour inside that model."""
