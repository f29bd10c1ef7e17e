"""Token-level losses for post-training language models."""
