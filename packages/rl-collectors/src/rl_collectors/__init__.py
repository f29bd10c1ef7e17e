"""Collect and evaluate policies, on one core or a cluster."""
