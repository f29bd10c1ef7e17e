"""Teams of one-agent algorithms. Each member learns for a group of agents that share its weights.

A layout (`groups`, `turns`) shows each member its group's steps as those of one agent in a larger batch.
"""
