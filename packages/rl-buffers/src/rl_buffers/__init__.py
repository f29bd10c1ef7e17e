"""A fast, safe replay buffer for PyTorch on a C++ core."""
