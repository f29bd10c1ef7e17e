"""What a tensor may contain: specs for observations and actions."""
