"""A run's settings: their types, presets, flags and schedules, and the algorithms by name."""
