"""What a run keeps: its folder, checkpoints, migrations and metrics."""
