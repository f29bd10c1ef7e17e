"""The training loop, and all that it knows of algorithms, sources and callbacks."""
