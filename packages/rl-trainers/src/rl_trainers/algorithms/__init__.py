"""One file for each algorithm and its close variants, with at most one base class above it before `Agent`."""
