"""One batched environment interface over many simulators."""
