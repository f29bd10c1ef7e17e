"""Contextual bandits: algorithms for tasks where an action earns only its immediate reward."""
