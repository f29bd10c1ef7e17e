"""Gradient steps: update rules, precision and several processes."""
