"""Teams of one-agent algorithms. Each member learns for a squad: the agents that share its weights.

A layout (`groups`, `turns`) shows each member its squad's steps as those of one agent in a larger batch.
"""
